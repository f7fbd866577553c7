"""The training loop."""

import contextlib
import dataclasses
import functools
import os
import secrets
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gin

from ponder._notice import announcing_compilation
from ponder.agents import RandomAgent
from ponder.agents.planning import PlanningAgent, PlanningGroup
from ponder.batch_steppers import LocalBatchStepper
from ponder.batch_steppers.base import MAX_ENVS
from ponder.config import Config
from ponder.envs import CartPole
from ponder.envs.wrapper_states import WrapperStates
from ponder.errors import (
    PonderError,
    require_callable,
    require_callables,
    require_count,
    require_methods,
    require_range,
)
from ponder.networks import KerasNetwork
from ponder.runner.audit import Audit
from ponder.runner.checkpoints import Checkpoints, read_state
from ponder.runner.evaluation import Evaluation, Evaluator
from ponder.runner.folder import RunFolder
from ponder.runner.interrupts import Interrupts
from ponder.runner.loggers import Logger, Metrics
from ponder.runner.metrics import cost_metrics, episode_metrics
from ponder.runner.parts import Learner
from ponder.runner.settings import Settings, describe_arguments
from ponder.runner.store import Attempt, attempting
from ponder.runner.terminal import TerminalLogger
from ponder.streams import derive_seeds
from ponder.trainers import SupervisedTrainer

# Each use of randomness gets its own branch of the run's seed.
_NETWORK, _TRAINER, _COLLECTION, _PERIODIC_EVALUATION, _EVALUATION = range(5)
_MODEL_NETWORK, _MODEL_TRAINER = range(5, 7)
_WRAPPERS_FILE = "wrappers.json"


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
        model_network_class: Likewise for the agent's learned model, as is
            `model_trainer_class`. By default, those that suit it. A model trainer with a
            `join(agent, network, model_network)` method trains the agent's network as well.
        seed: By default, the stored one when resuming, and else a random one.
        checkpoint_seconds: The least time between checkpoints. One is also written
            at exit.
        evaluate_every: Evaluates after every so many epochs.
        logger_classes: Zero-argument factories of `Logger`, besides the terminal's.
        resume: Whether to continue the run in `output_dir`.

    Attributes:
        network: The network being trained, or None. `model_network` is the learned model's.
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
        model_network_class: Callable[..., Any] | None = None,
        model_trainer_class: Callable[..., Any] | None = None,
        seed: int | None = None,
        checkpoint_seconds: float = 60.0,
        evaluate_every: int | None = None,
        n_evaluation_episodes: int = 16,
        logger_classes: Sequence[Callable[[], Logger]] = (),
        resume: bool = False,
    ) -> None:
        self._arguments = describe_arguments(Runner.__init__, locals())
        require_callable("env_class", env_class)
        require_callable("agent_class", agent_class)
        require_callable("network_class", network_class)
        require_callable("trainer_class", trainer_class or SupervisedTrainer)
        require_callable("model_network_class", model_network_class or KerasNetwork)
        require_callable("model_trainer_class", model_trainer_class or SupervisedTrainer)
        require_callable("batch_stepper_class", batch_stepper_class)
        require_callables("logger_classes", logger_classes)
        require_count("n_envs", n_envs)
        if n_envs > MAX_ENVS:
            raise PonderError(f"n_envs may be at most {MAX_ENVS:,}, not {n_envs:,}.")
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

        self.output_dir = None if output_dir is None else Path(output_dir).expanduser()
        if seed is None and resume and self._folder.holds_run():
            seed = self._folder.info()["seed"]
        self.seed = secrets.randbelow(2**31) if seed is None else int(seed)
        self.epoch = self._env_steps = 0
        self._n_epochs, self._n_precollect_epochs = n_epochs and int(n_epochs), n_precollect_epochs
        self._checkpoint_seconds, self._resume = checkpoint_seconds, resume
        self._evaluate_every, self._n_evaluation_episodes = (evaluate_every, n_evaluation_episodes)
        self._logger_classes, self._agent_class = logger_classes, agent_class

        signature, model_signature = _check_agent_in_env(agent_class(), env_class())
        own = Learner("", signature, network_class, trainer_class, self._seed_for(_NETWORK))
        model = Learner.of_model(
            model_signature,
            model_network_class,
            model_trainer_class,
            self._seed_for(_MODEL_NETWORK),
        )
        self._learners = own, model
        self.network, self.model_network = own.network, model.network
        self.evaluator = Evaluator(
            env_class,
            agent_class,
            own.shared_network_fn(),
            model.shared_network_fn(),
            episode_time_limit,
        )
        self._make_stepper = functools.partial(
            batch_stepper_class,
            env_class,
            agent_class,
            own.network_fn,
            n_envs,
            model_network_fn=model.network_fn,
        )

    def run(self, config: Config | None = None, name: str = "run", quiet: bool = False) -> None:
        """Train to the last epoch.

        Args:
            config: What to record as the run's config. By default, gin's bindings. Given
                one, the run warns of bindings that have no effect.
            name: Begins the name of a new folder under ./runs.
            quiet: Whether to leave the terminal alone.
        """
        settings = Settings.of(config, self._arguments)
        audit = Audit.of_training() if config else Audit()  # A script may bind for other uses.
        if self._evaluate_every:  # Its scope may hold a mistake of its own.
            _check_agent_in_env(self.evaluator.make_agent(), self.evaluator.make_env())
        self._make_trainers()
        loggers: list[Logger] = [] if quiet else [TerminalLogger()]
        loggers += [logger_class() for logger_class in self._logger_classes]
        for logger in loggers:
            require_methods("Each of logger_classes", logger, "begin", "log", "close")
        self._params()  # Builds the networks, to find a faulty one before any folder is made.
        with contextlib.ExitStack() as exits:
            if not quiet:
                exits.enter_context(announcing_compilation())
            attempt = exits.enter_context(attempting(self.output_dir, name, self._resume))
            self.output_dir = attempt.path
            self._interrupts = exits.enter_context(Interrupts())
            if self._folder.holds_run():
                self._folder.require_same_run(settings, self.seed, self._n_epochs)
                self._restore()
            with self._interrupts.allowed():
                self._stepper = self._make_stepper(
                    output_dir=self.output_dir, seed=self._seed_for(_COLLECTION)
                )
                require_methods("batch_stepper_class", self._stepper, "run_episode_batch", "close")
                exits.callback(self._stepper.close)
            self._folder.describe(settings, self.seed, self._n_epochs)
            history = self._folder.rewind_metrics(self.epoch)
            for logger in loggers:
                logger.begin(self.output_dir, self._n_epochs, history)
                exits.callback(logger.close)
            attempt.note_files()
            self._loop(loggers, attempt, audit)

    def evaluate(self, episodes: int = 100, seed: int = 0, search: bool = True) -> Evaluation:
        """Play episodes that no run trains on, with no exploration."""
        return self.evaluator.evaluate(episodes, evaluation_seed(seed), search)

    @property
    def _folder(self) -> RunFolder:
        assert self.output_dir is not None
        return RunFolder(self.output_dir)

    def _seed_for(self, *purpose: int) -> int:
        return derive_seeds(self.seed, *purpose)[0]

    def _make_trainers(self) -> None:
        own, model = self._learners
        model.make_trainer()
        if hasattr(model.trainer, "join"):
            model.trainer.join(self._agent_class(), own.network, model.network)
        elif hasattr(own.network, "train"):
            own.make_trainer()
        own.seed_trainer(self._seed_for(_TRAINER))
        model.seed_trainer(self._seed_for(_MODEL_TRAINER))

    def _params(self) -> list[Any]:
        return [learner.params for learner in self._learners]

    def _loop(self, loggers: Sequence[Logger], attempt: Attempt, audit: Audit) -> None:
        saved_epoch, saved_at, between_epochs = self.epoch, time.monotonic(), True
        first_trained = max(self.epoch, self._n_precollect_epochs) + 1
        try:
            while self._n_epochs is None or self.epoch < self._n_epochs:
                with self._interrupts.allowed():
                    episodes = self._collect()
                between_epochs = False
                metrics = self._learn(episodes)
                self._folder.append_metrics(metrics)
                self.epoch += 1
                between_epochs = True
                attempt.keep()
                for logger in loggers:
                    logger.log(dict(metrics))
                if self.epoch in (first_trained, self._n_epochs):
                    audit.warn(is_over=self.epoch == self._n_epochs)
                if time.monotonic() - saved_at >= self._checkpoint_seconds:
                    saved_epoch = self.epoch
                    self._save()
                    saved_at = time.monotonic()
        finally:
            if between_epochs and self.epoch > saved_epoch:
                self._save()

    def _collect(self) -> list[Any]:
        self._stepper.batch_number = self.epoch
        self._stepper.wrapper_states = self.evaluator.wrapper_states
        return self._stepper.run_episode_batch(
            *self._params(), epoch=self.epoch, time_limit=self.evaluator.time_limit
        )

    def _learn(self, episodes: list[Any]) -> Metrics:
        self._keep_wrapper_states(self._stepper.wrapper_states)
        metrics = episode_metrics(episodes)
        self._env_steps += sum(len(e.transition_batch.reward) for e in episodes)
        start = time.perf_counter()
        for learner in self._learners:
            metrics |= learner.learn(episodes, train=self.epoch >= self._n_precollect_epochs)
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
            result = self.evaluator.evaluate(self._n_evaluation_episodes, seed, search)
            metrics[f"{prefix}_return_mean"] = result.return_mean
            metrics[f"{prefix}_solved_rate"] = result.solved_rate  # type: ignore[assignment]
        return metrics | {"eval_seconds": time.perf_counter() - start}

    def _save(self) -> None:
        own, model = self._learners
        state = {"epoch": self.epoch, "env_steps": self._env_steps} | own.state() | model.state()
        self._folder.sync_metrics()
        files = own.files() | model.files()
        if self.evaluator.wrapper_states:
            files[_WRAPPERS_FILE] = self.evaluator.wrapper_states
        Checkpoints(self._folder.path).save(self.epoch, state, files)

    def _restore(self) -> None:
        checkpoints = Checkpoints(self._folder.path)
        if (latest := checkpoints.latest()) is None:
            return
        state = read_state(latest)
        self.epoch, self._env_steps = state["epoch"], state["env_steps"]
        for learner in self._learners:
            learner.restore(latest, state)
        self._keep_wrapper_states(WrapperStates.load(latest / _WRAPPERS_FILE))
        checkpoints.set_aside_after(latest)

    def _load_trained(self, run_path: Path, networks: bool) -> None:
        if latest := Checkpoints(run_path).latest():
            self._keep_wrapper_states(WrapperStates.load(latest / _WRAPPERS_FILE))
        if not networks or (self.network is None and self.model_network is None):
            return
        if latest is None:
            raise PonderError(f"{run_path} has no checkpoint yet.")
        for learner in self._learners:
            learner.restore(latest, {})

    def _keep_wrapper_states(self, states: WrapperStates | None) -> None:
        self.evaluator = dataclasses.replace(self.evaluator, wrapper_states=states)


def evaluation_seed(seed: int) -> int:
    """Turn a user's seed into a stepper's, apart from any that training uses."""
    require_count("seed", seed, minimum=0)
    return derive_seeds(seed, _EVALUATION)[0]


def _check_agent_in_env(agent: Any, env: Any) -> tuple[Any, Any]:
    """Return the signatures of the agent's network and its model's, if it can play in `env`."""
    try:
        if not hasattr(agent, "solve") or not hasattr(env, "step"):
            made = f"a {type(agent).__name__} and a {type(env).__name__}"
            raise PonderError(
                f"agent_class and env_class must make an agent and an env, not {made}."
            )
        if isinstance(agent, PlanningAgent):
            PlanningGroup([agent], [env])
        spaces = env.observation_space, env.action_space
        of_model = getattr(agent, "model_network_signature", lambda *_: None)
        return agent.network_signature(*spaces), of_model(*spaces)
    finally:
        if hasattr(env, "close"):
            env.close()
