"""The memory of a search, sized for its planner and model."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ponder.errors import PonderError, require_memory
from ponder.models.base import Floats, Ints, Model, Seeds
from ponder.planners.tree.edge_actions import edge_actions_for
from ponder.planners.tree.forest import SETTINGS, Forest, new_forest, tree_layout

if TYPE_CHECKING:
    from ponder.planners.tree.planner import TreePlanner

# The default size of a tree, in moves' worth of nodes, and the least for a graph.
MOVES_KEPT = 4
MIN_GRAPH_NODES = 8192
# Among more actions than this, a search that steps them all lists edges lazily, which costs it
# one more step for each expansion.
MANY_ACTIONS = 64
MAX_INDEX = 2**31 - 1
SMALLER = "Lower n_passes, max_nodes or n_envs."


class Choices(NamedTuple):
    """What the searches from n roots came to."""

    numbers: Ints  # [n] Of the edges to play.
    salts: Ints  # [n] Of the roots.
    values: Floats  # [n]
    qualities: Floats  # [n, n_actions]
    histograms: Floats  # [n, n_actions]


class TreeStore:
    """A forest with one tree for each of a model's seats, and the states of its nodes.

    Attributes:
        packed_settings: [1] The settings as a record, which is how kernels take them.
        width: The most edges that one pass steps at a time.
        n_lanes: The most passes that one tree has under way.
    """

    def __init__(self, planner: "TreePlanner", model: Model, streams: Seeds) -> None:
        self.edges = edge_actions_for(model.actions, planner.n_sampled_actions)
        self.width = self.edges.n if planner.deterministic else 1
        self.n_lanes = min(planner.leaf_batch_size, planner.n_passes)
        n_leaves, lazy = (
            planner.n_passes * planner.settings.n_leaves_to_expand,
            self.width > MANY_ACTIONS,
        )
        per_move = 1 + n_leaves * (self.width + lazy)
        settings = planner.settings._replace(
            nodes_per_move=per_move,
            edges_per_move=(1 + n_leaves if lazy else per_move) * self.edges.n,
            lazy_edges=lazy,
            n_passes=planner.n_passes,
        )
        if not model.actions.is_continuous:
            settings = settings._replace(widening_scale=0)
        self.settings = settings
        self.packed_settings = np.array([tuple(settings)], SETTINGS)
        self.max_nodes = _tree_size(planner, per_move)
        size = self.max_nodes, self.edges.n, settings, self.n_lanes
        tree_bytes = sum(math.prod(shape) * kind.itemsize for shape, kind in tree_layout(*size))
        what = f"A search of {len(streams)} trees of {self.max_nodes:,} nodes"
        require_memory(what, (len(streams) + 1) * tree_bytes, SMALLER)
        if max(math.prod(shape) for shape, _ in tree_layout(*size)) > MAX_INDEX:
            raise PonderError(f"{what} would have over {MAX_INDEX:,} edges in a tree. {SMALLER}")
        self.forest = new_forest(streams, *size)
        self.states: Any = None  # [n_trees, max_nodes, ...]

    def make_room_for(self, states: NDArray[Any]) -> None:
        """Allocate `self.states`, once a batch of the model's states has shown their form."""
        if self.states is None:
            shape = (*self.forest.nodes.shape, *states.shape[1:])
            n_bytes = math.prod(shape) * states.itemsize
            require_memory("The states in the search trees", n_bytes, SMALLER)
            self.states = np.empty(shape, states.dtype)

    def new_spare(self, n_trees: int) -> Forest:
        """Allocate trees that kept subtrees can be copied through."""
        max_nodes = self.max_nodes if self.settings.reuse_subtree else 1
        streams = np.zeros(n_trees, np.uint64)
        return new_forest(streams, max_nodes, self.edges.n, self.settings)

    def blank_choices(self, n: int) -> Choices:
        """Allocate the results of n searches."""
        shape = n, self.edges.n
        return Choices(
            np.empty(n, np.int64),
            np.empty(n, np.int64),
            np.empty(n),
            np.empty(shape),
            np.empty(shape),
        )


def _tree_size(planner: "TreePlanner", per_move: int) -> int:
    if not planner.settings.reuse_subtree:
        needed = default = per_move
    else:
        needed = per_move + 1
        least = MIN_GRAPH_NODES if planner.settings.graph_mode else 0
        default = max(MOVES_KEPT * per_move, least)
    if planner.max_nodes is not None and planner.max_nodes < needed:
        raise PonderError(
            f"max_nodes is {planner.max_nodes}, but one move's search may need {needed}."
        )
    return planner.max_nodes or default
