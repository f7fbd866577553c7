"""A tree search under way: its trees, and the route by which a move is searched."""

from typing import TYPE_CHECKING

from ponder.data.requests import Coroutine
from ponder.errors import PonderError
from ponder.models.base import Model, Positions
from ponder.planners.base import Decisions, DenseSource, Hardware, PassContext, Search
from ponder.planners.determinism import DeterminismCheck
from ponder.planners.raters import is_built_in
from ponder.planners.rating_functions import FunctionRater
from ponder.planners.tree.fused.route import FusedRoute, obstacle_to_fusing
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
        store, seats = self.store, roots.seats
        store.make_room_for(roots.states)
        try:
            if self._fused and self._fused.can_run(watched=each_pass is not None):
                choices, total_depth, drew = self._fused.run(roots)
                if drew and self._check:
                    yield from self._check.wander(roots)
            else:
                choices, total_depth = yield from self._rounds.run(roots, each_pass)
        except BaseException:
            store.forest.heads["n_nodes"][seats] = 0  # Leaves that were never rated must not last.
            raise
        self.n_passes += self._planner.n_passes * len(seats)
        self.total_depth += total_depth
        return self._decisions(roots, choices)

    def _decisions(self, roots: Positions, choices: Choices) -> Decisions:
        numbers, values, qualities, histograms = choices
        if not self.model.actions.is_continuous:
            info = {"value": values, "qualities": qualities, "action_histogram": histograms}
            return Decisions(numbers, info)
        salts = self.store.forest.heads["salt"][roots.seats]
        return Decisions(self.store.edges.actions(salts, numbers), {"value": values})
