"""Exact values in a game's tree.

An edge is proven once it leads, by no chance, to a proven node. A node is proven once all of its
edges are, or one of them is worth the game's `max_return`. Passes leave proven edges alone, so
each adds to the rest, and a small game is solved in as many passes as its tree has nodes.
"""

import math

from ponder._jit import inlined
from ponder.models.base import OPEN, Floats
from ponder.planners.tree.descent import refresh, stale_edges
from ponder.planners.tree.forest import NONE, Record, Settings, Tree, edge_range, path_end, unsigned
from ponder.planners.tree.phases import beats


@inlined
def proving_backup(tree: Tree, settings: Settings) -> None:
    """Recompute the values along the pass. A node is worth at least its best proven edge."""
    leaf = path_end(tree)
    if leaf.status == OPEN and leaf.n_edges == 0:  # No legal action, so no reward.
        leaf.value, leaf.proven = 0.0, True
    for depth in range(tree.walk.depth - 1, -1, -1):
        step = tree.path[unsigned(depth)]
        node = tree.nodes[unsigned(step.node)]
        node.visits += 1
        tree.edges[unsigned(step.edge)].visits += 1
        for index in stale_edges(node, step.edge, settings):
            edge = tree.edges[index]
            if edge.visits:
                refresh(tree, settings, node, edge)
                edge.proven |= _leads_to_proof(tree, edge)
        total, count, sure, all_proven = node.rating, 1, -math.inf, True
        for index in edge_range(node):
            edge = tree.edges[index]
            if edge.proven:
                sure = max(sure, edge.quality)
            else:
                total, count = total + edge.visits * edge.quality, count + edge.visits
                all_proven = False
        node.proven = all_proven or sure >= settings.max_return
        node.value = sure if node.proven else max(sure, total / count)


@inlined
def _leads_to_proof(tree: Tree, edge: Record) -> bool:
    if edge.by_chance or edge.n_outcomes != 1:
        return False
    return tree.nodes[tree.outcomes[edge.first_outcome].child].proven


@inlined
def decide_by_proof(
    tree: Tree, settings: Settings, rival: int, value: float, qualities: Floats, histogram: Floats
) -> tuple[int, float]:
    """Prefer the best proven edges to `rival`, an unproven one, if they are worth its `value`."""
    root, sure, n_best = tree.nodes[tree.head.root], -math.inf, 0
    for index in edge_range(root):
        edge = tree.edges[index]
        if edge.proven and edge.quality >= sure:
            sure, n_best = edge.quality, 1 + n_best * (edge.quality == sure)
    # A certain loss is no better than any estimate, even one that overshoots it.
    if rival != NONE and (sure < value or sure <= -settings.max_return):
        return rival, value
    best, best_score, n_ties = NONE, -math.inf, 0
    for index in edge_range(root):
        edge = tree.edges[index]
        is_best = edge.proven and edge.quality == sure
        histogram[edge.action] = is_best / n_best
        qualities[edge.action] = edge.quality if edge.has_quality else min(root.rating, sure)
        # The quickest win, and else the line that was hardest to refute.
        score = 0 if settings.temperature else -edge.visits if sure > 0 else edge.visits
        if is_best:
            wins, n_ties = beats(tree, score, best_score, n_ties)
            if wins:
                best, best_score = index, score
    return best, sure
