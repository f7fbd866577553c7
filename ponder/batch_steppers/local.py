"""Playing a batch of episodes in this process."""

import contextlib
import os
import time
from collections.abc import Sequence
from typing import Any

import gin

from ponder.agents.base import OnlineAgent
from ponder.agents.planning import PlanningAgent, PlanningGroup
from ponder.batch_steppers.base import BatchStats, BatchStepper, Factory
from ponder.batch_steppers.scheduler import Scheduler
from ponder.batch_steppers.server import RequestServer
from ponder.envs.model_env import reset_env
from ponder.errors import PonderError, blamed_seat, episode_error
from ponder.streams import derive_seeds


@gin.configurable
class LocalBatchStepper(BatchStepper):
    """Plays its episodes side by side, and batches their network requests.

    Like-configured planning agents search in lockstep, as one forest.

    Args:
        env_class: A zero-argument factory, as are `agent_class` and `network_fn`.
        output_dir: The run's folder, kept as an attribute for subclasses.
        model_network_fn: Makes the network that answers `MODEL_PREDICTION`.
    """

    # The index of the first env, where this plays one worker's share of a batch.
    _first_index = 0

    def __init__(
        self,
        env_class: Factory,
        agent_class: Factory,
        network_fn: Factory | None,
        n_envs: int,
        output_dir: str | os.PathLike[str] | None = None,
        model_network_fn: Factory | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(n_envs, seed)
        self.output_dir = output_dir
        self._envs_and_agents = [(env_class(), agent_class()) for _ in range(n_envs)]
        for kind, made in zip(
            ("env", "agent"), zip(*self._envs_and_agents, strict=True), strict=True
        ):
            if len(set(map(id, made))) < n_envs:
                raise PonderError(f"{kind}_class must make a new {kind} each time it is called.")
        self._server = RequestServer(network_fn, model_network_fn, *derive_seeds(self.seed))

    def _run(self, agent_params: Any, model_params: Any, solve_kwargs: dict[str, Any]) -> list[Any]:
        start, stats = time.perf_counter(), BatchStats(env_seconds=-self._env_seconds())
        self._server.update(agent_params, model_params)
        pairs = dict(enumerate(self._envs_and_agents, self._first_index))
        coroutines = {}
        for index, (env, agent) in pairs.items():
            try:
                self._seed_episode(index, env, agent)
                coroutines[index] = agent.solve(env, **solve_kwargs)
            except Exception as error:
                raise episode_error(error, [index]) from error
        with contextlib.ExitStack() as seats:
            for indices in _like_agents(pairs):
                group = _form_group(pairs, indices)
                group.search.offer_network(self._server.dense_model)
                for seat, index in enumerate(indices):
                    seats.enter_context(pairs[index][1].seated(group, seat))
            results = Scheduler(self._server, stats).run(coroutines)

        searches = {
            agent._group.search
            for _, agent in pairs.values()
            if isinstance(agent, PlanningAgent) and agent._group
        }
        stats.n_passes = sum(search.n_passes for search in searches)
        stats.total_depth = sum(search.total_depth for search in searches)
        self._server.add_direct_use(stats)
        stats.env_seconds += self._env_seconds()
        stats.seconds = time.perf_counter() - start
        self.stats = stats
        return results

    def _release(self) -> None:
        for env, _ in self._envs_and_agents:
            if hasattr(env, "close"):
                env.close()

    def _seed_episode(self, index: int, env: Any, agent: Any) -> None:
        seeds = derive_seeds(self.seed, self.batch_number, index, n=3)
        if type(agent).solve is OnlineAgent.solve:
            agent._env_seed = seeds[0]  # A second reset would skip every other level of some envs.
        else:
            reset_env(env, seeds[0])
        if hasattr(agent, "reseed"):
            agent.reseed(seeds[1])
        if hasattr(env, "action_space") and not isinstance(agent, PlanningAgent):
            env.action_space.seed(seeds[2])  # Plug-in agents often sample from it.

    def _env_seconds(self) -> float:
        return sum(getattr(agent, "env_seconds", 0) for _, agent in self._envs_and_agents)


def _like_agents(pairs: dict[int, tuple[Any, Any]]) -> list[list[int]]:
    """Sort the agents that can plan in lockstep into groups, by env index."""
    groups: list[tuple[Any, list[int]]] = []
    for index, (env, agent) in pairs.items():
        if isinstance(agent, PlanningAgent) and agent.lockstep:
            key = agent.group_key(env)  # Users' settings need not be hashable.
            members = next((members for other, members in groups if other == key), [])
            if not members:
                groups.append((key, members))
            members.append(index)
    return [members for _, members in groups]


def _form_group(pairs: dict[int, tuple[Any, Any]], indices: Sequence[int]) -> PlanningGroup:
    envs, agents = zip(*(pairs[index] for index in indices), strict=True)
    try:
        return PlanningGroup(agents, envs)
    except Exception as error:
        raise episode_error(error, [indices[blamed_seat(error) or 0]]) from error
