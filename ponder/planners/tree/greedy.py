"""Acting from a value network alone: play the root's best action, one step ahead."""

import math

from ponder._jit import inlined
from ponder.models.base import Floats
from ponder.planners.tree.descent import refresh
from ponder.planners.tree.forest import NONE, Settings, Tree, edge_range
from ponder.planners.tree.phases import Algorithm, beats


@inlined
def _prepare(tree: Tree, settings: Settings) -> None:
    pass


@inlined
def _select(tree: Tree, settings: Settings) -> tuple[int, int]:
    """Step every action, unless the rater has rated the actions itself."""
    root = tree.nodes[tree.head.root]
    is_done = tree.walk.last_edge != NONE or tree.edges[root.first_edge].has_quality
    return root.first_edge, 0 if is_done else root.n_edges


@inlined
def _backup(tree: Tree, settings: Settings) -> None:
    root = tree.nodes[tree.head.root]
    for index in edge_range(root):
        tree.edges[index].visits = tree.edges[index].n_samples
        refresh(tree, settings, root, tree.edges[index])


@inlined
def _decide(
    tree: Tree, settings: Settings, qualities: Floats, histogram: Floats
) -> tuple[int, float]:
    best, best_quality, n_ties = NONE, -math.inf, 0
    for index in edge_range(tree.nodes[tree.head.root]):
        quality = qualities[tree.edges[index].action] = tree.edges[index].quality
        wins, n_ties = beats(tree, quality, best_quality, n_ties)
        if wins:
            best, best_quality = index, quality
    histogram[tree.edges[best].action] = 1.0
    return best, best_quality


GREEDY = Algorithm(_prepare, _select, _backup, _decide)
