"""The training loop."""

import contextlib
import functools
import os
import secrets
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gin

from ponder.agents import RandomAgent
from ponder.agents.planning import PlanningAgent, PlanningGroup
from ponder.batch_steppers import LocalBatchStepper
from ponder.config import Config
from ponder.envs import CartPole
from ponder.errors import (
    PonderError,
    require_callable,
    require_callables,
    require_count,
    require_range,
)
from ponder.networks import KerasNetwork
from ponder.runner.checkpoints import NETWORK_FILE, Checkpoints, read_state
from ponder.runner.evaluation import Evaluation, Evaluator
from ponder.runner.folder import RunFolder, new_run_path
from ponder.runner.interrupts import Interrupts
from ponder.runner.loggers import Logger, Metrics
from ponder.runner.metrics import cost_metrics, episode_metrics
from ponder.runner.terminal import TerminalLogger
from ponder.streams import derive_seeds
from ponder.trainers import SupervisedTrainer

# Each use of randomness gets its own branch of the run's seed.
_NETWORK, _TRAINER, _COLLECTION, _PERIODIC_EVALUATION, _EVALUATION = range(5)


@gin.configurable
class Runner:
    """Trains an agent's network. An epoch plays one episode in each env, then trains.

    An agent that needs no network is only played and measured.

    Args:
        output_dir: The run folder. By default, a new one under ./runs.
        env_class: A zero-argument factory, as is `agent_class`.
        network_class: Is given the agent's network signature, as is `trainer_class`.
        n_epochs: None runs until stopped.
        n_precollect_epochs: How many of the first epochs do not train.
        seed: By default, the stored one when resuming, and else a random one.
        checkpoint_seconds: The least time between checkpoints. One is also written
            at exit.
        evaluate_every: Evaluates after every so many epochs.
        logger_classes: Zero-argument factories of `Logger`, besides the terminal's.
        resume: Whether to continue the run in `output_dir`.

    Attributes:
        network: The network being trained, or None.
        epoch: How many epochs are done.
    """

    def __init__(
        self,
        output_dir: str | os.PathLike[str] | None = None,
        env_class: Callable[..., Any] = CartPole,
        agent_class: Callable[[], Any] = RandomAgent,
        network_class: Callable[..., Any] = KerasNetwork,
        trainer_class: Callable[..., Any] | None = SupervisedTrainer,
        batch_stepper_class: Callable[..., Any] = LocalBatchStepper,
        n_envs: int = 16,
        n_epochs: int | None = 10,
        n_precollect_epochs: int = 0,
        episode_time_limit: int | None = None,
        *,
        seed: int | None = None,
        checkpoint_seconds: float = 60.0,
        evaluate_every: int | None = None,
        n_evaluation_episodes: int = 16,
        logger_classes: Sequence[Callable[[], Logger]] = (),
        resume: bool = False,
    ) -> None:
        require_callable("env_class", env_class)
        require_callable("agent_class", agent_class)
        require_callable("network_class", network_class)
        require_callable("trainer_class", trainer_class or SupervisedTrainer)
        require_callable("batch_stepper_class", batch_stepper_class)
        require_callables("logger_classes", logger_classes)
        require_count("n_envs", n_envs)
        require_count("n_precollect_epochs", n_precollect_epochs, minimum=0)
        require_count("n_evaluation_episodes", n_evaluation_episodes)
        require_range("checkpoint_seconds", checkpoint_seconds, 0)
        for name, count, minimum in (
            ("n_epochs", n_epochs, 1),
            ("episode_time_limit", episode_time_limit, 1),
            ("evaluate_every", evaluate_every, 1),
            ("seed", seed, 0),
        ):
            if count is not None:
                require_count(name, count, minimum)
        if resume and output_dir is None:
            raise PonderError("To resume, name the run's folder with --output-dir.")

        self.output_dir = None if output_dir is None else Path(output_dir)
        if seed is None and resume and self._folder.holds_run():
            seed = self._folder.info()["seed"]
        self.seed = secrets.randbelow(2**31) if seed is None else seed
        self.epoch = self._env_steps = 0
        self._n_epochs, self._n_precollect_epochs = n_epochs, n_precollect_epochs
        self._checkpoint_seconds, self._resume = checkpoint_seconds, resume
        self._evaluate_every, self._n_evaluation_episodes = (evaluate_every, n_evaluation_episodes)
        self._logger_classes, self._trainer_class = logger_classes, trainer_class

        self._signature = _check_agent_in_env(agent_class(), env_class())
        network_fn = functools.partial(network_class, self._signature)
        self.network = None if self._signature is None else network_fn()
        if hasattr(self.network, "reseed"):
            self.network.reseed(self._seed_for(_NETWORK))  # type: ignore[union-attr]
        self.evaluator = Evaluator(env_class, agent_class, network_fn, episode_time_limit)
        self._make_stepper = functools.partial(
            batch_stepper_class, env_class, agent_class, network_fn, n_envs
        )

    def run(self, config: Config | None = None, name: str = "run", quiet: bool = False) -> None:
        """Train to the last epoch.

        Args:
            config: What to record as the run's config. By default, gin's bindings.
            name: Begins the name of a new folder under ./runs.
            quiet: Whether to leave the terminal alone.
        """
        config = config or Config(gin.config_str())
        self._trainer = self._make_trainer()
        loggers: list[Logger] = [] if quiet else [TerminalLogger()]
        loggers += [logger_class() for logger_class in self._logger_classes]
        # Building the network now finds a faulty model before any folder is made.
        getattr(self.network, "params", None)
        self.output_dir = self.output_dir or new_run_path(name)
        with contextlib.ExitStack() as exits:
            exits.enter_context(self._folder.locked(self._resume))
            self._interrupts = exits.enter_context(Interrupts())
            if self._folder.holds_run():
                self._folder.require_same_run(config, self.seed, self._n_epochs)
                self._restore()
            with self._interrupts.allowed():
                self._stepper = self._make_stepper(
                    output_dir=self.output_dir, seed=self._seed_for(_COLLECTION)
                )
                exits.callback(self._stepper.close)
            self._folder.describe(config, self.seed, self._n_epochs)
            history = self._folder.rewind_metrics(self.epoch)
            for logger in loggers:
                logger.begin(self.output_dir, self._n_epochs, history)
                exits.callback(logger.close)
            self._loop(loggers)

    def evaluate(self, episodes: int = 100, seed: int = 0, search: bool = True) -> Evaluation:
        """Play episodes that no run trains on, with no exploration."""
        return self.evaluator.evaluate(self.network, episodes, evaluation_seed(seed), search)

    @property
    def _folder(self) -> RunFolder:
        assert self.output_dir is not None
        return RunFolder(self.output_dir)

    def _seed_for(self, *purpose: int) -> int:
        return derive_seeds(self.seed, *purpose)[0]

    def _make_trainer(self) -> Any:
        if self._trainer_class is None or not hasattr(self.network, "train"):
            return None
        trainer = self._trainer_class(self._signature)
        if hasattr(trainer, "reseed"):
            trainer.reseed(self._seed_for(_TRAINER))
        return trainer

    def _loop(self, loggers: Sequence[Logger]) -> None:
        saved_epoch, saved_at, between_epochs = self.epoch, time.monotonic(), True
        try:
            while self._n_epochs is None or self.epoch < self._n_epochs:
                with self._interrupts.allowed():
                    episodes = self._collect()
                between_epochs = False
                metrics = self._learn(episodes)
                self._folder.append_metrics(metrics)
                self.epoch += 1
                between_epochs = True
                for logger in loggers:
                    logger.log(dict(metrics))
                if time.monotonic() - saved_at >= self._checkpoint_seconds:
                    saved_epoch = self.epoch
                    self._save()
                    saved_at = time.monotonic()
        finally:
            if between_epochs and self.epoch > saved_epoch:
                self._save()

    def _collect(self) -> list[Any]:
        self._stepper.batch_number = self.epoch
        return self._stepper.run_episode_batch(
            getattr(self.network, "params", None),
            epoch=self.epoch,
            time_limit=self.evaluator.time_limit,
        )

    def _learn(self, episodes: list[Any]) -> Metrics:
        metrics = episode_metrics(episodes)
        self._env_steps += sum(len(e.transition_batch.reward) for e in episodes)
        start = time.perf_counter()
        if self._trainer is not None:
            for episode in episodes:
                self._trainer.add_episode(episode)
            if self.epoch >= self._n_precollect_epochs:
                losses = self._trainer.train_epoch(self.network) or {}
                metrics |= {name: float(loss) for name, loss in losses.items()}
        metrics |= cost_metrics(self._stepper.stats)
        metrics["train_seconds"] = time.perf_counter() - start
        every, done = self._evaluate_every, self.epoch + 1
        if every and done % every == 0:
            metrics |= self._evaluate_periodically()
        return {"epoch": self.epoch, "env_steps": self._env_steps} | metrics

    def _evaluate_periodically(self) -> Metrics:
        start, metrics = time.perf_counter(), {}
        seed = self._seed_for(_PERIODIC_EVALUATION, self.epoch)
        modes = {"eval": True}
        with contextlib.suppress(PonderError):  # Not every agent can do without search.
            self.evaluator.make_agent(search=False)
            modes["eval_network"] = False
        for prefix, search in modes.items():
            result = self.evaluator.evaluate(
                self.network, self._n_evaluation_episodes, seed, search
            )
            metrics[f"{prefix}_return_mean"] = result.return_mean
            metrics[f"{prefix}_solved_rate"] = result.solved_rate  # type: ignore[assignment]
        return metrics | {"eval_seconds": time.perf_counter() - start}

    def _save(self) -> None:
        state = {"epoch": self.epoch, "env_steps": self._env_steps}
        if hasattr(self._trainer, "get_state"):
            state["trainer"] = self._trainer.get_state()
        self._folder.sync_metrics()
        Checkpoints(self._folder.path).save(self.epoch, state, self.network)

    def _restore(self) -> None:
        checkpoints = Checkpoints(self._folder.path)
        if (latest := checkpoints.latest()) is None:
            return
        state = read_state(latest)
        self.epoch, self._env_steps = state["epoch"], state["env_steps"]
        if self.network is not None:
            self.network.restore(latest / NETWORK_FILE)
        if "trainer" in state:
            self._trainer.set_state(state["trainer"])
        checkpoints.set_aside_after(latest)


def evaluation_seed(seed: int) -> int:
    """Turn a user's seed into a stepper's, apart from any that training uses."""
    require_count("seed", seed, minimum=0)
    return derive_seeds(seed, _EVALUATION)[0]


def _check_agent_in_env(agent: Any, env: Any) -> Any:
    """Return the agent's network signature, or say why it cannot play in `env`."""
    try:
        if not hasattr(agent, "solve") or not hasattr(env, "step"):
            made = f"a {type(agent).__name__} and a {type(env).__name__}"
            raise PonderError(
                f"agent_class and env_class must make an agent and an env, not {made}."
            )
        if isinstance(agent, PlanningAgent):
            PlanningGroup([agent], [env])
        return agent.network_signature(env.observation_space, env.action_space)
    finally:
        if hasattr(env, "close"):
            env.close()
