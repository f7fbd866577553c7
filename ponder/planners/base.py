"""What every planner is to the agent that uses it."""

import abc
import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Self

import numpy as np
import optree
from gymnasium import Space

from ponder.data.actions import Actions
from ponder.data.requests import Coroutine
from ponder.data.signatures import NetworkSignature
from ponder.errors import PonderError, require_count
from ponder.models.base import Ints, Model, Positions

# Entered around each pass, for callbacks.
PassContext = Callable[[], AbstractContextManager[Any]]


MAX_BUDGET = 100_000_000


def require_budget(name: str, value: Any, minimum: int = 1) -> None:
    """Refuse a number of passes, expansions or rollouts that no move could take."""
    require_count(name, value, minimum)
    if value > MAX_BUDGET:
        raise PonderError(f"{name} is {value:,}, and the limit is {MAX_BUDGET:,}.")


class EqualByAttributes:
    """A part of a planner. Parts of one class with equal attributes can stand in for each other."""

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return False
        own, shape = optree.tree_flatten(object.__getstate__(self))
        others, other_shape = optree.tree_flatten(object.__getstate__(other))
        return shape == other_shape and all(map(_are_equal, own, others))

    def __hash__(self) -> int:
        return hash(type(self))

    def _with(self, **changes: Any) -> Self:
        """Copy without calling the class, to which gin would pass its bindings again."""
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed


def _are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, np.ndarray):
        return np.array_equal(one, other)
    same = one is other or (type(one) is type(other) and one == other)
    return isinstance(same, bool | np.bool_) and bool(same)  # A tensor compares by element.


class Decisions(NamedTuple):
    """For each of n roots, an action (a number or a row) and a row of each `agent_info` entry."""

    actions: np.ndarray
    info: dict[str, np.ndarray]


class Line(NamedTuple):
    """Consecutive moves from each of n roots, m in all, with each root's in a row."""

    n_moves: Ints  # [n]
    states: np.ndarray  # [m, ...] Where each is made.
    decisions: Decisions  # Of m rows.


class Search(abc.ABC):
    """A planner's working memory for the envs of one model.

    Attributes:
        streams: [n_seats] Each seat's random stream.
        n_passes: How many passes have been run, over all seats.
        total_depth: The sum of those passes' depths.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.streams = np.zeros(len(model.envs), np.uint64)
        self.n_passes = 0
        self.total_depth = 0

    def begin_episode(self, seat: int, seed: int) -> None:
        """Forget a seat's past, and restart its random stream."""
        self.streams[seat] = seed

    @abc.abstractmethod
    def plan(self, roots: Positions, each_pass: PassContext | None = None) -> Coroutine[Decisions]:
        """Choose an action at each root. Each seat may be there once."""

    def plan_ahead(self, roots: Positions) -> Coroutine[Line]:
        """Plan for a caller who will play every choice, so that the next may follow at once.

        A line stops at or before a step that ends its episode, or draws random numbers.
        """
        return Line(np.ones_like(roots.seats), roots.states, (yield from self.plan(roots)))

    def take_network_use(self) -> tuple[int, float]:
        """Return the rows and seconds that it has spent in the network without yielding."""
        return 0, 0.0

    def view(self, env_index: int) -> Any:
        """Copy an env's latest tree, if it has one."""
        return None


class Planner(abc.ABC):
    """A planning algorithm with its settings. Equal planners can run in lockstep."""

    @property
    def plays_games(self) -> bool:
        """Whether it takes an opponent to play for itself, and not to help."""
        return False

    def require_suited(self, actions: Actions) -> None:  # noqa: B027
        """Refuse actions that it cannot search with its settings."""

    @abc.abstractmethod
    def network_signature(
        self, observation_space: Space[Any], action_space: Space[Any]
    ) -> NetworkSignature | None:
        """Describe the network that the planner asks, if it asks one."""

    @abc.abstractmethod
    def start(self, model: Model) -> Search:
        """Allocate the working memory for planning in `model`."""
