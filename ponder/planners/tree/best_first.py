"""Best-first search for a goal, by the rule of Levin tree search (Orseau et al., 2018).

A pass tries the cheapest untried action anywhere in the tree. One that ends a line of d actions,
which the policy would take with probability π, costs

    ln(d / π) − value_weight × the value of the state where it is taken.

Each edge holds the least cost beneath it, so a descent finds that action with no queue. A state
that is met again is searched again only if the new line has gathered more reward on the way.
"""

import math

from ponder._jit import inlined
from ponder.models.base import OPEN, TERMINATED, Floats
from ponder.planners.tree.forest import (
    NONE,
    Record,
    Settings,
    Tree,
    descend,
    edge_range,
    is_above,
    path_end,
    retire,
)
from ponder.planners.tree.phases import Algorithm, beats


@inlined
def _prepare(tree: Tree, settings: Settings) -> None:
    _price_edges(tree, settings, tree.nodes[tree.head.root], 0, 0.0)
    tree.head.best_return, tree.nodes[tree.head.root].gathered = -math.inf, 0.0


@inlined
def _price_edges(tree: Tree, settings: Settings, node: Record, depth: int, surprise: float) -> None:
    """Give a new node's edges their costs. `surprise` is −ln π of the line to it."""
    base = _cost_besides_surprise(settings, node, depth) + surprise
    is_open = node.status == OPEN and depth < tree.head.horizon
    for index in edge_range(node):
        edge = tree.edges[index]
        prior = (1 - settings.uniform_share) * edge.prior + settings.uniform_share / node.n_edges
        edge.cost = base - math.log(max(prior, 1e-30)) if is_open else math.inf


@inlined
def _cost_besides_surprise(settings: Settings, node: Record, depth: int) -> float:
    return math.log(depth + 1) - settings.value_weight * node.rating


@inlined
def _cheapest(tree: Tree, node: Record) -> int:
    best, best_score, n_ties = NONE, -math.inf, 0
    for index in edge_range(node):
        if tree.edges[index].cost < math.inf:
            wins, n_ties = beats(tree, -tree.edges[index].cost, best_score, n_ties)
            if wins:
                best, best_score = index, -tree.edges[index].cost
    return best


@inlined
def _reprice_path(tree: Tree) -> None:
    for depth in range(tree.walk.depth, 0, -1):
        cost = math.inf
        for index in edge_range(tree.nodes[tree.path[depth].node]):
            cost = min(cost, tree.edges[index].cost)
        tree.edges[tree.path[depth - 1].edge].cost = cost


@inlined
def _select(tree: Tree, settings: Settings) -> tuple[int, int]:
    """A pass goes on until it meets a new state, or a goal."""
    head, walk = tree.head, tree.walk
    if walk.last_edge != NONE:
        edge, walk.last_edge = walk.last_edge, NONE
        child, is_new = tree.nodes[walk.last_child], head.n_nodes > walk.n_nodes_before
        gathered = path_end(tree).gathered + tree.outcomes[tree.edges[edge].first_outcome].reward
        if is_new or _is_goal(tree, settings, tree.edges[edge]):
            child.gathered = gathered
            descend(tree, edge, walk.last_child)
            return 0, 0
        if is_above(gathered, child.gathered):
            retire(tree, child)
            _forget_step(tree, tree.edges[edge])
            return edge, 1
        tree.edges[edge].cost = math.inf
        _reprice_path(tree)
        walk.depth = 0
    while not tree.nodes[head.root].proven:
        index = _cheapest(tree, path_end(tree))
        if index == NONE:  # Only at the root: every state has been met.
            break
        if not tree.edges[index].n_outcomes:
            walk.n_nodes_before = head.n_nodes
            return index, 1
        descend(tree, index, tree.outcomes[tree.edges[index].first_outcome].child)
    head.passes_left = 0
    return 0, 0


@inlined
def _forget_step(tree: Tree, edge: Record) -> None:
    """Undo an edge's only step, which is the tree's latest."""
    edge.first_outcome, edge.n_outcomes, edge.n_samples = NONE, 0, 0
    tree.head.n_outcomes -= 1


@inlined
def _is_goal(tree: Tree, settings: Settings, edge: Record) -> bool:
    outcome = tree.outcomes[edge.first_outcome]
    return tree.nodes[outcome.child].status == TERMINATED and outcome.reward > settings.goal_reward


@inlined
def _backup(tree: Tree, settings: Settings) -> None:
    head, walk = tree.head, tree.walk
    if not walk.depth:
        return
    last = tree.path[walk.depth - 1]
    others = _cost_besides_surprise(settings, tree.nodes[last.node], walk.depth - 1)
    _price_edges(tree, settings, path_end(tree), walk.depth, tree.edges[last.edge].cost - others)
    _reprice_path(tree)

    worth = path_end(tree).rating
    for depth in range(walk.depth - 1, -1, -1):
        node, edge = tree.nodes[tree.path[depth].node], tree.edges[tree.path[depth].edge]
        worth = tree.outcomes[edge.first_outcome].reward + settings.discount * worth
        edge.quality = max(edge.quality, worth) if edge.visits else worth
        edge.has_quality = True
        node.visits += 1
        edge.visits += 1
    found = _is_goal(tree, settings, tree.edges[last.edge])
    if found or worth > head.best_return:
        tree.nodes[head.root].proven, head.best_return = found, worth
        for depth in range(walk.depth):
            for index in edge_range(tree.nodes[tree.path[depth].node]):
                tree.edges[index].proven = index == tree.path[depth].edge


@inlined
def _decide(
    tree: Tree, settings: Settings, qualities: Floats, histogram: Floats
) -> tuple[int, float]:
    root = tree.nodes[tree.head.root]
    best = root.first_edge  # If every action stays put.
    for index in edge_range(root):
        edge = tree.edges[index]
        qualities[edge.action] = edge.quality if edge.has_quality else root.rating
        best = index if edge.proven else best
    histogram[tree.edges[best].action] = 1.0
    return best, qualities[tree.edges[best].action]


BEST_FIRST = Algorithm(_prepare, _select, _backup, _decide)
