"""What sets one tree search apart from another."""

import functools
import inspect
import numbers
import typing
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
from numba.extending import is_jitted

from ponder._jit import record, user_function
from ponder.errors import PonderError, require_flag, require_range
from ponder.models.base import Floats
from ponder.planners.base import EqualByAttributes
from ponder.planners.tree import defaults
from ponder.planners.tree.forest import EDGE_FIELDS, NODE_FIELDS, Record, Tree
from ponder.planners.tree.phases import Phases, phases_of


class Algorithm(EqualByAttributes):
    """A tree search's formulas, as static methods that Ponder compiles.

    A move is `prepare`, then `select` and `backup` for each pass, and then `decide`. Most variants
    write only `score` and `update`, which the default `select` and `backup` call. Of `score`,
    `choose` and `select`, the one that the nearest class defines is used. So it is with `update`
    and `backup`.

    Each attribute that is annotated as a float, an int or a bool is a field of `params`.

    Attributes:
        node_statistics: The fields that it adds to each node, as names and dtypes. They start at 0.
        edge_statistics: Those that it adds to each edge.
        plays_games: Whether it negates a value where the mover changes. A class that writes its
            own `backup` must set this again to play games.
        expands_all_actions: Whether `select` steps all of a node's edges at once.
    """

    node_statistics: ClassVar[dict[str, Any]] = {}
    edge_statistics: ClassVar[dict[str, Any]] = {}
    plays_games: ClassVar[bool] = True
    expands_all_actions: ClassVar[bool] = False

    @staticmethod
    def prepare(tree: Tree, params: Record) -> None:
        """Ready the root, which has been rated, for a move's passes."""

    @staticmethod
    def score(tree: Tree, node: Record, edge: Record, params: Record) -> float:
        """Score an edge. The highest is taken, ties at random, and -inf never."""
        raise NotImplementedError

    @staticmethod
    def choose(tree: Tree, node: Record, params: Record) -> int:
        """Return the index of the edge to take from a node, or -1 to end the pass there."""
        raise NotImplementedError

    @staticmethod
    def select(tree: Tree, params: Record) -> tuple[int, int]:
        """Extend the pass with `descend`, and return the edges to step as `(first, count)`.

        It is called again once they are stepped. A count of 0 ends the pass.
        """
        raise NotImplementedError

    @staticmethod
    def update(tree: Tree, node: Record, edge: Record, return_: float, params: Record) -> None:
        """Learn from an edge that the pass took, and the return that followed for its mover.

        It is called from the leaf upward, once the step's visits and means are up to date. If it
        sets `node.value`, the qualities above are computed from that.
        """

    @staticmethod
    def backup(tree: Tree, params: Record) -> None:
        """Fold the finished pass into the nodes and edges on its path."""
        raise NotImplementedError

    @staticmethod
    def decide(tree: Tree, qualities: Floats, histogram: Floats, params: Record) -> tuple[int, float]:
        """Return the index of the root's edge to play, and the root's value.

        `qualities` and `histogram` are [n_actions], and go into `agent_info`. They come filled with
        the edges' qualities and shares of the visits, and may be changed. By default, the most
        visited edge is played.
        """
        raise NotImplementedError

    def for_evaluation(self) -> Self:
        """Return the algorithm without its exploration, for measuring an agent."""
        return self

    def _best_ranks(self, edges: Any, node: Record) -> list[int]:
        """List the ranks among which `TreeView.best_rank` goes by visits, or none for all."""
        return []


def compiled_phases(algorithm: Algorithm) -> Phases:
    """Compile an algorithm's methods, with the defaults around or in place of them."""

    def nearest(*names: str) -> tuple[str | None, Any]:
        for owner in type(algorithm).__mro__:
            if owner is not Algorithm and (own := [name for name in names if name in vars(owner)]):
                if len(own) > 1:
                    raise PonderError(f"{owner.__name__} has {' and '.join(own)}. Keep one.")
                return own[0], _compiled(algorithm, own[0])
        return None, None

    kind, select = nearest("score", "choose", "select")
    if kind is None:
        raise PonderError(f"{type(algorithm).__name__} must define score, choose or select.")
    if kind != "select":
        select = defaults.select_by(defaults.choose_by(select) if kind == "score" else select)
    kind, backup = nearest("update", "backup")
    return phases_of(
        nearest("prepare")[1] or defaults.prepare,
        select,
        defaults.backup_with(backup) if kind == "update" else backup or defaults.mean_backup,
        nearest("decide")[1] or defaults.most_visited,
    )


def _compiled(algorithm: Algorithm, name: str) -> Callable[..., Any]:
    method, wanted = getattr(algorithm, name), list(inspect.signature(getattr(Algorithm, name)).parameters)
    if is_jitted(method):
        return method
    if not inspect.isfunction(method) or len(inspect.signature(method).parameters) != len(wanted):
        raise PonderError(
            f"{type(algorithm).__name__}.{name} must be a static method of ({', '.join(wanted)})."
        )
    return _user_function(method)


_user_function = functools.cache(user_function)


def params_of(algorithm: Algorithm) -> np.ndarray:
    """Pack an algorithm's numbers and flags into the record that its methods get as `params`."""
    hints = typing.get_type_hints(type(algorithm))
    kinds = {name: kind for name, kind in hints.items() if kind in (float, int, bool)}
    values = [getattr(algorithm, name) for name in kinds]
    for (name, kind), value in zip(kinds.items(), values, strict=True):
        name = f"{type(algorithm).__name__}.{name}"
        if kind is bool:
            require_flag(name, value)
        elif kind is int and not isinstance(value, numbers.Integral):
            raise PonderError(f"{name} must be an integer, not {value!r}.")
        elif value not in (np.inf, -np.inf):
            require_range(name, value, -np.inf)
    return np.array((*values, False), record(**kinds, _end=bool))  # A record cannot be empty.


def statistics_of(algorithm: Algorithm, name: str) -> dict[str, Any]:
    """Gather `node_statistics` or `edge_statistics` from the algorithm's class and its bases."""
    fields: dict[str, Any] = {}
    for owner in reversed(type(algorithm).__mro__):
        fields |= vars(owner).get(name, {})
    shared = NODE_FIELDS if name == "node_statistics" else EDGE_FIELDS
    for field, dtype in fields.items():
        if field in shared or np.dtype(dtype).base.kind not in "biuf":
            raise PonderError(
                f"{type(algorithm).__name__}.{name} cannot have {field!r}. Each must hold numbers, "
                f"and have none of the names {', '.join(shared)}."
            )
    return fields
