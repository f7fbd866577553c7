"""Deterministic MCTS: greedy descents over a graph of running-mean values.

After Miłoś et al. (2019), "Uncertainty-sensitive learning and planning with ensembles".
"""

import math

from ponder._jit import accessor, inlined
from ponder.models.base import OPEN, Floats
from ponder.planners.tree.forest import (
    NONE,
    Record,
    Settings,
    Tree,
    can_descend,
    descend,
    edge_range,
    path_end,
)
from ponder.planners.tree.phases import Algorithm, beats
from ponder.streams import integer, uniform


@inlined
def _prepare(tree: Tree, settings: Settings) -> None:
    pass


@inlined
def _select(tree: Tree, settings: Settings) -> tuple[int, int]:
    walk = tree.walk
    if walk.wants_edges:
        walk.wants_edges = False
        descend(tree, walk.last_edge, walk.last_child)
    while can_descend(tree, path_end(tree)):
        node = path_end(tree)
        if not _is_expanded(tree, node):
            walk.leaves_left -= 1
            return node.first_edge, node.n_edges
        edge = _best_edge(tree, settings, node, settings.avoid_loops)
        if edge == NONE:
            walk.dead_end = True
            break
        child = _outcome(tree, edge).child
        is_unlisted = tree.nodes[child].first_edge == NONE and tree.nodes[child].status == OPEN
        if is_unlisted and walk.leaves_left:  # Stepping its edge again shows its legal actions.
            walk.wants_edges = True
            return edge, 1
        descend(tree, edge, child)
        if walk.leaves_left == 0:
            break
    return 0, 0


@inlined
def _backup(tree: Tree, settings: Settings) -> None:
    value = path_end(tree).value
    if tree.walk.dead_end:
        value = settings.dead_end_value
        _add_sample(path_end(tree), value)
    for depth in range(tree.walk.depth - 1, -1, -1):
        step = tree.path[depth]
        value = _outcome(tree, step.edge).reward + settings.discount * value
        _add_sample(tree.nodes[step.node], value)
        tree.edges[step.edge].visits += 1
        _refresh(tree, settings, step.edge)


@inlined
def _decide(
    tree: Tree, settings: Settings, qualities: Floats, histogram: Floats
) -> tuple[int, float]:
    root = tree.nodes[tree.head.root]
    best = _best_edge(tree, settings, root, settings.avoid_loops)
    if best == NONE:  # Every action stays put, and one must still be played.
        best = _best_edge(tree, settings, root, False)
    for edge in edge_range(root):
        qualities[tree.edges[edge].action] = tree.edges[edge].quality
    histogram[tree.edges[best].action] = 1.0
    if settings.epsilon and uniform(tree.stream) < settings.epsilon:
        best = root.first_edge + integer(tree.stream, root.n_edges)
    return best, root.value


@inlined
def _best_edge(tree: Tree, settings: Settings, node: Record, avoid_path: bool) -> int:
    best, best_quality, n_ties = NONE, -math.inf, 0
    for edge in edge_range(node):
        quality = _refresh(tree, settings, edge)
        if avoid_path and tree.nodes[_outcome(tree, edge).child].mark == tree.walk.mark:
            continue
        wins, n_ties = beats(tree, quality, best_quality, n_ties)
        if wins:
            best, best_quality = edge, quality
    return best


@inlined
def _refresh(tree: Tree, settings: Settings, index: int) -> float:
    edge, outcome = tree.edges[index], _outcome(tree, index)
    edge.quality = outcome.reward + settings.discount * tree.nodes[outcome.child].value
    edge.has_quality = True
    return edge.quality


@accessor
def _outcome(tree: Tree, edge: int) -> Record:
    return tree.outcomes[tree.edges[edge].first_outcome]


@inlined
def _is_expanded(tree: Tree, node: Record) -> bool:
    expanded = True
    for edge in edge_range(node):
        expanded &= tree.edges[edge].n_outcomes > 0
    return expanded


@inlined
def _add_sample(node: Record, value: float) -> None:
    node.visits += 1
    node.value += (value - node.value) / node.visits


DETERMINISTIC = Algorithm(_prepare, _select, _backup, _decide)
