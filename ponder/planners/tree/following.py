"""Searching once, and then playing the whole line that the search found."""

import collections
import dataclasses
from typing import NamedTuple

import numpy as np

from ponder.data.actions import Actions
from ponder.data.requests import Coroutine
from ponder.errors import PonderError, require_count
from ponder.models.base import Ints, Model, Positions
from ponder.planners.base import Decisions, PassContext, Search
from ponder.planners.tree.planner import TreePlanner
from ponder.planners.tree.search import TreeSearch
from ponder.planners.tree.view import TreeView


@dataclasses.dataclass(frozen=True)
class LinePlanner(TreePlanner):
    """A tree search whose algorithm marks its best line with `proven`."""

    max_searches: int | None = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_searches is not None:
            require_count("max_searches", self.max_searches)

    def require_suited(self, actions: Actions) -> None:
        if actions.is_continuous:
            raise PonderError(f"Best-first search needs discrete actions, not {actions.space}.")

    def start(self, model: Model) -> TreeSearch:
        return LineSearch(self, model)


class _Move(NamedTuple):
    key: int  # Of the state that it is meant for.
    action: int
    value: float


class LineSearch(TreeSearch):
    """Searches again at the end of a line, or off it. With no search left, it acts at random."""

    def __init__(self, planner: LinePlanner, model: Model) -> None:
        super().__init__(planner, model)
        self._max_searches = planner.max_searches or np.iinfo(np.int64).max
        self._lines = [collections.deque[_Move]() for _ in model.envs]
        self._n_searches = np.zeros(len(model.envs), np.int64)
        self._just_searched = np.zeros(len(model.envs), bool)

    plan_ahead = Search.plan_ahead  # Its moves come from its lines, one at a time.

    def begin_episode(self, seat: int, seed: int) -> None:
        super().begin_episode(seat, seed)
        self._lines[seat].clear()
        self._n_searches[seat] = 0

    def view(self, seat: int) -> TreeView | None:
        return super().view(seat) if self._just_searched[seat] else None

    def plan(self, roots: Positions, each_pass: PassContext | None = None) -> Coroutine[Decisions]:
        seats, lines = roots.seats, [self._lines[seat] for seat in roots.seats.tolist()]
        for line, key in zip(lines, roots.keys.tolist(), strict=True):
            if line and line[0].key != key:
                line.clear()
        is_lost = np.array([not line for line in lines])
        searches = is_lost & (self._n_searches[seats] < self._max_searches)
        self._just_searched[seats] = searches
        expansions = np.zeros(len(seats), np.int64)
        if searches.any():
            expansions[searches] = yield from self._search(roots.take(searches), each_pass)

        actions, values = (
            self.model.actions.draw(self.streams, seats, roots.masks),
            np.zeros(len(seats)),
        )
        for row, line in enumerate(lines):
            if line:
                _, actions[row], values[row] = line.popleft()
        histograms = 1.0 * (actions[:, None] == np.arange(self.model.actions.n))
        info = {"value": values, "action_histogram": histograms, "expansions": expansions}
        return Decisions(actions, info)

    def _search(self, roots: Positions, each_pass: PassContext | None) -> Coroutine[Ints]:
        """Fill the seats' lines, and return how many states each search met."""
        n_passes = self.n_passes
        yield from super().plan(roots, each_pass)
        n_nodes = self.store.forest.heads["n_nodes"][roots.seats]
        self.n_passes = n_passes + int(n_nodes.sum()) - len(n_nodes)  # It stops at a goal.
        self._n_searches[roots.seats] += 1
        self.fetch_trees(roots.seats.tolist())
        for seat in roots.seats.tolist():
            self._lines[seat].extend(self._best_line(seat))
        return n_nodes

    def _best_line(self, seat: int) -> list[_Move]:
        forest, line = self.store.forest, []
        nodes, edges, children = (
            forest.nodes[seat],
            forest.edges[seat],
            forest.outcomes[seat]["child"],
        )
        keys, firsts, counts, marks = (
            nodes["key"],
            nodes["first_edge"],
            nodes["n_edges"],
            edges["proven"],
        )
        node = forest.heads["root"][seat]
        while True in (own := marks[firsts[node] : firsts[node] + counts[node]].tolist()):
            edge = edges[firsts[node] + own.index(True)]
            line.append(_Move(int(keys[node]), int(edge["action"]), float(edge["quality"])))
            node = children[edge["first_outcome"]]
        return line
