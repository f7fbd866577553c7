"""Descending and backing up through chance outcomes, whatever chooses the actions.

Values are recomputed from the children on the way up, which in a tree equals the
mean of the sampled returns, and stays right when nodes share children:

    Q(s, a) = Σ frequency(outcome) × (reward + discount × V(child))
    V(s) = (rating + Σ visits(a) × Q(s, a)) / (1 + Σ visits(a))

In a game, V(child) counts negatively where the other player is to move.
"""

import math
from collections.abc import Callable

from ponder._jit import inlined
from ponder.models.base import OPEN
from ponder.planners.tree.forest import (
    NONE,
    Record,
    Settings,
    Tree,
    can_descend,
    descend,
    edge_range,
    path_end,
    quality_scale,
    unsigned,
    widen_range,
)
from ponder.streams import integer

# A chance edge is stepped on every visit while it has fewer outcomes than this times
# the root of its visits. Past that it revisits known ones, so that the tree still
# deepens when no outcome ever repeats (Couëtoux et al., 2011).
OUTCOME_WIDENING = 3.0


def descent_by(choose: Callable[..., int]) -> Callable[..., tuple[int, int]]:
    """Make an algorithm's `select` from `choose(tree, settings, node, quality_scale)`."""

    @inlined
    def select(tree: Tree, settings: Settings) -> tuple[int, int]:
        walk = tree.walk
        if walk.last_edge != NONE:
            descend(tree, walk.last_edge, walk.last_child)
            walk.leaves_left -= walk.last_was_new
            walk.last_edge = NONE
        node, scale = path_end(tree), quality_scale(tree)
        while walk.leaves_left and can_descend(tree, node) and node.n_edges:
            index = unsigned(choose(tree, settings, node, scale))
            if _needs_sample(tree.edges[index]):
                return index, 1
            child = unsigned(_known_child(tree, tree.edges[index]))
            descend(tree, index, child)
            node = tree.nodes[child]
        return 0, 0

    return select


@inlined
def _needs_sample(edge: Record) -> bool:
    if not edge.by_chance:
        return edge.n_outcomes == 0
    return edge.n_outcomes < OUTCOME_WIDENING * math.sqrt(edge.visits + 1)


@inlined
def _known_child(tree: Tree, edge: Record) -> int:
    """Draw one of an edge's outcomes, as often as the model gave it."""
    outcome = tree.outcomes[unsigned(edge.first_outcome)]
    if edge.n_outcomes > 1:
        remaining = integer(tree.stream, edge.n_samples) - outcome.count
        while remaining >= 0:
            outcome = tree.outcomes[outcome.next]
            remaining -= outcome.count
    return outcome.child


@inlined
def backup(tree: Tree, settings: Settings) -> None:
    """Recompute the values along the pass."""
    leaf = path_end(tree)
    if leaf.status == OPEN and leaf.n_edges == 0:  # No legal action, so no reward.
        leaf.value = 0.0
    for depth in range(tree.walk.depth - 1, -1, -1):
        step = tree.path[unsigned(depth)]
        node = tree.nodes[unsigned(step.node)]
        node.visits += 1
        tree.edges[unsigned(step.edge)].visits += 1
        for index in stale_edges(node, step.edge, settings):
            if tree.edges[index].visits:
                refresh(tree, settings, node, tree.edges[index])
        total = node.rating
        for index in edge_range(node):
            total += tree.edges[index].visits * tree.edges[index].quality
        node.value = total / node.visits


@inlined
def stale_edges(node: Record, taken: int, settings: Settings) -> range:
    """The edges that a pass may have changed. In a graph, other paths change children too."""
    first, count = (node.first_edge, node.n_edges) if settings.graph_mode else (taken, 1)
    return range(unsigned(first), unsigned(first) + unsigned(count))


@inlined
def refresh(tree: Tree, settings: Settings, node: Record, edge: Record) -> None:
    """Recompute the quality of one of a node's edges from its outcomes."""
    total, index = 0.0, edge.first_outcome
    while index > NONE:
        outcome = tree.outcomes[index]
        child = tree.nodes[unsigned(outcome.child)]
        future = settings.discount * (child.value if child.player == node.player else -child.value)
        total += outcome.count * (outcome.reward + future)
        index = outcome.next
    if edge.n_samples:
        edge.quality = total if edge.n_samples == 1 else total / edge.n_samples
        edge.has_quality = True
        widen_range(tree, edge.quality)
