"""Playing a whole group's episodes as arrays, with no Python for each env at each move.

It gives what each agent's `solve` would, where nothing of the user's could tell the two apart.
"""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from ponder.agents.base import OnlineAgent, finished_episode
from ponder.agents.planning import PlanningAgent, PlanningGroup, require_moves
from ponder.data.episodes import Episode, Transition
from ponder.data.requests import Coroutine, result_of
from ponder.envs.imagination import NO_LIMIT
from ponder.errors import blame, require_count
from ponder.models import CompiledModel
from ponder.models.base import TERMINATED, Ints, Positions


def can_play_as_arrays(
    group: PlanningGroup, agents: Sequence[PlanningAgent], solve_kwargs: dict[str, Any]
) -> bool:
    """Tell whether only Ponder's own code would see the moves of these episodes."""
    usual = {"solve": OnlineAgent.solve, "reset": PlanningAgent.reset, "act": PlanningAgent.act}
    return (
        type(group.search.model) is CompiledModel
        and not group.search.may_use_envs
        and solve_kwargs.keys() <= {"epoch", "time_limit"}
        and not any(agent.callbacks or agent._given_action_space for agent in agents)
        and all(
            getattr(getattr(agent, name), "__func__", None) is function
            for agent in agents
            for name, function in usual.items()
        )
    )


def play_as_arrays(
    group: PlanningGroup,
    agents: Sequence[PlanningAgent],
    epoch: int | None = None,
    time_limit: int | None = None,
) -> Coroutine[list[Episode]]:
    """Play an episode in each of the group's envs, whose agents are seated in it."""
    if time_limit is not None:
        require_count("time_limit", time_limit)
    model: Any = group.search.model
    seats, firsts = np.arange(len(agents)), []
    for seat, (agent, env) in enumerate(zip(agents, group.envs, strict=True)):
        try:
            firsts.append(np.array(observation := agent._reset_env(env)))
            result_of(agent.reset(env, observation))
            agent._seed_search()
        except Exception as error:
            blame(error, seat)
            raise
    log = _Log(model, np.array(firsts))
    with model.imagine(seats, firsts, [time_limit or NO_LIMIT] * len(seats)) as now:
        while len(now.seats):
            require_moves(now)
            actions, info = yield from group.search.plan(now)
            start = time.perf_counter()
            reached = _take_real_steps(model, now, actions)
            model.horizons[now.seats] -= 1
            done = (reached.status == TERMINATED) | (model.horizons[now.seats] == 0)
            log.add(now, actions, info, reached, done)
            now = reached._replace(depths=now.depths)
            if done.any():
                now = now.take(np.flatnonzero(~done))
            agents[0].env_seconds += time.perf_counter() - start
    return log.episodes()


def _take_real_steps(model: CompiledModel, now: Positions, actions: Any) -> Positions:
    """As `CompiledEnv.step`: only dynamics that draw get a seed from the env's generator."""
    actions = model.actions.as_played(actions)
    seeds = np.zeros(len(actions), np.uint64)
    reached = result_of(model.step(now.seats, now.depths, now.states, actions, seeds))
    if reached.by_chance.any():
        for row in np.flatnonzero(reached.by_chance).tolist():
            seeds[row] = model.envs[now.seats[row]].np_random.integers(2**63)
        reached = result_of(model.step(now.seats, now.depths, now.states, actions, seeds))
    return reached


class _Log:
    """Keeps each move's rows, and tells the envs where they stand when they need to know."""

    def __init__(self, model: CompiledModel, first_observations: np.ndarray) -> None:
        self._model, self._first_observations = model, first_observations
        self._moves: list[tuple[Any, ...]] = []
        self._endings: dict[int, tuple[dict[str, Any], bool]] = {}
        self._first_steps = [env.elapsed_steps for env in model.envs]
        # A user's step_info may keep count of what it sees.
        self._tells_each_step = any(
            not getattr(env.step_info, "__module__", "").startswith("ponder.") for env in model.envs
        )

    def add(
        self, now: Positions, actions: Any, info: dict[str, Any], reached: Positions, done: Any
    ) -> None:
        """Record one move of the envs that are still playing."""
        if self._model.is_game:
            following = np.where(reached.status == TERMINATED, now.players, reached.players)
            info = info | {
                "to_play": now.players.astype(int),
                "next_to_play": following.astype(int),
            }
        self._moves.append((now.seats, actions, reached.rewards, done, reached.observations, info))
        for row in range(len(done)) if self._tells_each_step else np.flatnonzero(done).tolist():
            self._tell(int(now.seats[row]), reached.states[row], reached.status[row] == TERMINATED)

    def episodes(self) -> list[Episode]:
        """Sort the rows into one episode for each env."""
        *columns, infos = zip(*self._moves, strict=True)
        seats, actions, rewards, dones, observations = map(np.concatenate, columns)
        info = {key: np.concatenate([move[key] for move in infos]) for key in infos[0]}
        actions = self._model.actions.decode_all(actions)

        def episode(seat: int, rows: Ints) -> Episode:
            reached = observations[rows]
            left = np.concatenate([self._first_observations[seat : seat + 1], reached[:-1]])
            own_info = {key: column[rows] for key, column in info.items()}
            batch = Transition(left, actions[rows], rewards[rows], dones[rows], reached, own_info)
            return finished_episode(batch, *self._endings[seat])

        by_seat = np.split(np.argsort(seats, kind="stable"), np.bincount(seats).cumsum()[:-1])
        return [episode(seat, rows) for seat, rows in enumerate(by_seat)]

    def _tell(self, seat: int, state: np.ndarray, terminated: bool) -> None:
        env = self._model.envs[seat]
        env.state, env.elapsed_steps = state, self._first_steps[seat] + len(self._moves)
        try:
            info = env.step_info(bool(terminated), env._is_out_of_time())
        except Exception as error:
            blame(error, seat)
            raise
        self._endings[seat] = info, bool(terminated)
