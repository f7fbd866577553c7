"""Agents that are a thin shell around a planner, alone or in lockstep with others."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from ponder.agents.base import CallbackClasses, OnlineAgent
from ponder.agents.callbacks import hooks
from ponder.data.actions import DiscreteActions
from ponder.data.requests import Coroutine
from ponder.data.signatures import NetworkSignature
from ponder.envs.compiled import runs_compiled
from ponder.envs.masks import empty_mask_error
from ponder.errors import PonderError, blame
from ponder.models import ClonedModel, CompiledModel, Model
from ponder.models.observed import ObservedModel
from ponder.planners.base import Planner
from ponder.planners.tree.search import TreePlanner, TreeSearch
from ponder.planners.tree.view import TreeView

Move = tuple[Any, dict[str, Any]]


class MoveRequest(NamedTuple):
    """What an agent in lockstep yields to its stepper, once a move."""

    group: "PlanningGroup"
    seat: int
    observation: Any


class PlanningGroup:
    """Like-configured agents that share one model and one search, each in a seat."""

    def __init__(self, agents: Sequence["PlanningAgent"], envs: Sequence[Any]) -> None:
        self.agents, self.envs = agents, envs
        first = agents[0]
        model = first.model_class_for(envs[0])(envs, first.actions_in(envs[0]))
        listeners = [hooks(agent.callbacks, "on_model_step") for agent in agents]
        if any(listeners):
            model = ObservedModel(model, [functools.partial(_call, h) for h in listeners])
        self.search = first.planner.start(model)
        self._pass_hooks = [
            (hooks(agent.callbacks, "on_pass_begin"), hooks(agent.callbacks, "on_pass_end"))
            for agent in agents
        ]
        self._watches_passes = any(begin or end for begin, end in self._pass_hooks)

    def plan(self, requests: Sequence[MoveRequest]) -> Coroutine[list[Move]]:
        """Choose a move for each request."""
        _, seats, observations = zip(*requests, strict=True)
        limits = [self.agents[seat]._steps_left for seat in seats]
        each_pass = functools.partial(self._pass, seats) if self._watches_passes else None
        model = self.search.model
        with model.imagine(np.array(seats, np.int64), observations, limits) as roots:
            if not (movable := roots.masks.any(axis=1)).all():
                raise blame(empty_mask_error(), seats[movable.argmin()])
            actions, info = yield from self.search.plan(roots, each_pass)
        moves: list[Move] = [(model.actions.decode(a), {}) for a in actions.tolist()]
        for key, rows in info.items():
            for (_, agent_info), row in zip(moves, rows, strict=True):
                agent_info[key] = row
        return moves

    @contextlib.contextmanager
    def _pass(self, seats: Sequence[int]) -> Iterator[None]:
        for seat in seats:
            _call(self._pass_hooks[seat][0])
        yield
        for seat in seats:
            _call(self._pass_hooks[seat][1])


def _call(functions: Sequence[Callable[..., None]], *args: Any) -> None:
    for function in functions:
        function(*args)


class PlanningAgent(OnlineAgent):
    """Chooses each move with a planner, from the state that the env is really in.

    Attributes:
        lockstep: Whether a stepper may plan for it together with others. Its `act` then
            yields one internal request in place of network requests. A subclass that
            overrides `act` may expect to see those, so it is off there unless set.
    """

    lockstep = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        nearest = next(c for c in cls.__mro__ if vars(c).keys() & {"act", "lockstep"})
        cls.lockstep = vars(nearest).get("lockstep", False)

    def __init__(
        self,
        planner: Planner,
        model_class: type[Model] | None,
        action_space: Space[Any] | None,
        seed: int | None,
        callback_classes: CallbackClasses,
    ) -> None:
        super().__init__(action_space, seed, callback_classes)
        if action_space is not None:
            DiscreteActions(action_space)
        self.planner = planner
        self._model_class = model_class
        self._group: PlanningGroup | None = None
        self._seat = 0
        self._served_by_stepper = False

    def network_signature(
        self, observation_space: Space[Any], action_space: Space[Any]
    ) -> NetworkSignature | None:
        return self.planner.network_signature(observation_space, action_space)

    def reseed(self, seed: int) -> None:
        super().reseed(seed)
        self._needs_seed = True

    def reset(self, env: Any, observation: Any) -> Coroutine[None]:
        yield from super().reset(env, observation)
        if not (self._served_by_stepper and self._group.envs[self._seat] is env):  # type: ignore[union-attr]
            self._group, self._seat = PlanningGroup([self], [env]), 0
            self._served_by_stepper = False
        self._needs_seed = True

    def act(self, observation: Any) -> Coroutine[Move]:
        if self._group is None:
            raise PonderError("Run the agent's reset(env, observation) before act.")
        if self._needs_seed:
            self._group.search.begin_episode(self._seat, int(self.rng.integers(2**63)))
            self._needs_seed = False
        request = MoveRequest(self._group, self._seat, observation)
        if self._served_by_stepper:
            return (yield request)
        return (yield from self._group.plan([request]))[0]

    def model_class_for(self, env: Any) -> type[Model]:
        """Return the given model class, or else the fastest that is true to `env`."""
        compiled = runs_compiled(env) and self._given_action_space in (None, env.action_space)
        return self._model_class or (CompiledModel if compiled else ClonedModel)

    def actions_in(self, env: Any) -> DiscreteActions:
        """Number the actions that the agent has in `env`."""
        given = self._given_action_space
        return DiscreteActions(env.action_space if given is None else given)

    def group_key(self, env: Any) -> tuple[Any, ...]:
        """Return something that is equal for agents that can share a group."""
        model_class = self.model_class_for(env)
        watched = bool(hooks(self.callbacks, "on_model_step"))
        space = self._given_action_space or env.action_space
        return self.planner, model_class, model_class.batch_key(env), space, watched

    @contextlib.contextmanager
    def seated(self, group: PlanningGroup, seat: int) -> Iterator[None]:
        """For a stepper: while this lasts, `act` yields a `MoveRequest` for `group`."""
        self._group, self._seat, self._served_by_stepper = group, seat, True
        try:
            yield
        finally:
            self._served_by_stepper = False

    def _replan(self, **changes: Any) -> None:
        self.planner = dataclasses.replace(self.planner, **changes)  # type: ignore[type-var]
        self._group = None


class MCTSAgent(PlanningAgent):
    """A planning agent that grows a tree."""

    planner: TreePlanner

    @property
    def last_tree(self) -> TreeView | None:
        """A read-only copy of the latest search, or None before the first."""
        if self._group is None or self._needs_seed:
            return None
        assert isinstance(self._group.search, TreeSearch)
        return self._group.search.view(self._seat)

    def _look_one_step_ahead(self) -> None:
        """A value network alone can act only by comparing the root's children."""
        settings = self.planner.settings._replace(n_leaves_to_expand=1, reuse_subtree=False)
        self._replan(n_passes=1, settings=settings)
