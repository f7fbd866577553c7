"""A tree search under way: its trees, and the route by which a move is searched."""

from typing import TYPE_CHECKING

import numpy as np

from ponder.data.requests import Coroutine
from ponder.errors import PonderError
from ponder.models.base import Model, Positions
from ponder.planners.base import Decisions, DenseSource, Hardware, Line, PassContext, Search
from ponder.planners.determinism import DeterminismCheck
from ponder.planners.raters import is_built_in
from ponder.planners.rating_functions import FunctionRater
from ponder.planners.tree.fused.route import FusedRoute, Searched, obstacle_to_fusing
from ponder.planners.tree.rounds import RoundsRoute
from ponder.planners.tree.store import Choices, TreeStore
from ponder.planners.tree.view import TreeView

if TYPE_CHECKING:
    from ponder.planners.tree.planner import TreePlanner


class TreeSearch(Search):
    """Searches in one kernel where it can, and else in rounds. Both grow the same trees."""

    def __init__(self, planner: "TreePlanner", model: Model) -> None:
        super().__init__(model)
        self._planner = planner
        self.store = TreeStore(planner, model, self.streams)
        self.may_use_envs = not is_built_in(planner.rater) or type(planner.rater) is FunctionRater
        self._check = (
            DeterminismCheck(model) if planner.deterministic and not planner.looks_once else None
        )
        self._rounds = RoundsRoute(planner, model, self.store, self._check)
        self._fused: FusedRoute | None = None
        self.run_on(Hardware(), lambda: None)

    def run_on(self, hardware: Hardware, dense_model: DenseSource) -> None:
        if (obstacle := obstacle_to_fusing(self._planner, self.model)) is None:
            self._fused = FusedRoute(self._planner, self.model, self.store, hardware, dense_model)
        elif hardware.device != "cpu":
            raise PonderError(f"This search cannot run on the GPU: {obstacle}.")

    def begin_episode(self, seat: int, seed: int) -> None:
        super().begin_episode(seat, seed)
        self.store.forest.heads["n_nodes"][seat] = 0

    def fetch_trees(self, seats: list[int]) -> None:
        """Make sure that the store holds these seats' trees, which may be on the GPU."""
        if self._fused:
            self._fused.fetch_trees(seats)

    def view(self, seat: int) -> TreeView | None:
        """Copy a seat's latest tree, if it has one."""
        store = self.store
        if not (n_nodes := store.forest.heads["n_nodes"][seat]):
            return None
        self.fetch_trees([seat])
        return TreeView(store.forest, seat, store.states[seat, :n_nodes], store.edges)

    def plan(self, roots: Positions, each_pass: PassContext | None = None) -> Coroutine[Decisions]:
        return self._decisions((yield from self._run(roots, each_pass, plays_on=False)).choices)

    def plan_ahead(self, roots: Positions) -> Coroutine[Line]:
        searched = yield from self._run(roots, None, plays_on=True)
        n_moves = np.ones_like(roots.seats) if searched.n_moves is None else searched.n_moves
        return Line(n_moves, searched.states, self._decisions(searched.choices))

    def _run(
        self, roots: Positions, each_pass: PassContext | None, plays_on: bool
    ) -> Coroutine[Searched]:
        self.store.make_room_for(roots.states)
        try:
            if self._fused and self._fused.can_run(watched=each_pass is not None):
                searched = self._fused.run(roots, plays_on)
                if searched.draws and self._check:
                    yield from self._check.repeat(*searched.draws)
            else:
                choices, total_depth = yield from self._rounds.run(roots, each_pass)
                searched = Searched(None, roots.states, choices, total_depth)
        except BaseException:
            # Leaves that were never rated must not last.
            self.store.forest.heads["n_nodes"][roots.seats] = 0
            raise
        self.n_passes += self._planner.n_passes * len(searched.states)
        self.total_depth += searched.total_depth
        return searched

    def _decisions(self, choices: Choices) -> Decisions:
        numbers, salts, values, qualities, histograms = choices
        if self.model.actions.is_continuous:
            return Decisions(self.store.edges.actions(salts, numbers), {"value": values})
        info = {"value": values, "qualities": qualities, "action_histogram": histograms}
        return Decisions(numbers, info)
