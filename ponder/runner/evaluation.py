"""Measuring an agent on fresh episodes."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import gin

from ponder.batch_steppers import LocalBatchStepper
from ponder.config.loading import EVALUATION_SCOPE
from ponder.errors import require_count
from ponder.runner.metrics import episode_metrics

MAX_ENVS = 32


class Evaluation(NamedTuple):
    """How an agent did. `solved_rate` is None if the env never reports success."""

    episodes: int
    return_mean: float
    return_std: float
    solved_rate: float | None
    length_mean: float


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """Builds envs and agents under the gin scope `evaluation`, and plays them."""

    env_class: Callable[..., Any]
    agent_class: Callable[[], Any]
    network_fn: Callable[[], Any]
    time_limit: int | None

    def make_env(self, **kwargs: Any) -> Any:
        """Make an env."""
        with gin.config_scope(EVALUATION_SCOPE):
            return self.env_class(**kwargs)

    def make_agent(self, search: bool = True) -> Any:
        """Make an agent that does not explore."""
        with gin.config_scope(EVALUATION_SCOPE):
            return self.agent_class().for_evaluation(search)

    def evaluate(self, network: Any, n_episodes: int, seed: int, search: bool = True) -> Evaluation:
        """Play `n_episodes` with `network`, which is None for an agent that needs none."""
        require_count("episodes", n_episodes)
        n_batches = math.ceil(n_episodes / MAX_ENVS)
        n_envs = math.ceil(n_episodes / n_batches)
        network_fn = self.network_fn if network is None else lambda: network
        episodes = []
        with LocalBatchStepper(
            self.make_env, lambda: self.make_agent(search), network_fn, n_envs, seed=seed
        ) as stepper:
            for _ in range(n_batches):
                batch = stepper.run_episode_batch(None, time_limit=self.time_limit)
                episodes += [_without_observations(episode) for episode in batch]
        metrics = episode_metrics(episodes[:n_episodes])
        return Evaluation(n_episodes, *(metrics[key] for key in Evaluation._fields[1:]))


def _without_observations(episode: Any) -> Any:
    steps = episode.transition_batch._replace(observation=None, next_observation=None)
    return episode._replace(transition_batch=steps)
