"""MCTS with a selection rule such as PUCT, and with chance outcomes.

Values are recomputed from the children on the way up, which in a tree equals the
mean of the sampled returns, and stays right when nodes share children:

    Q(s, a) = Σ frequency(outcome) × (reward + discount × V(child))
    V(s) = (rating + Σ visits(a) × Q(s, a)) / (1 + Σ visits(a))
"""

import functools
import inspect
import math

from ponder._jit import inlined, user_function
from ponder.errors import PonderError
from ponder.models.base import OPEN, Floats
from ponder.planners.selection import SelectionRule
from ponder.planners.tree.forest import (
    NONE,
    Record,
    Settings,
    Tree,
    can_descend,
    descend,
    edge_range,
    path_end,
    widen_range,
)
from ponder.planners.tree.phases import Algorithm, beats
from ponder.streams import gamma, integer, uniform

# A chance edge is stepped on every visit while it has fewer outcomes than this times
# the root of its visits. Past that it revisits known ones, so that the tree still
# deepens when no outcome ever repeats (Couëtoux et al., 2011).
OUTCOME_WIDENING = 3.0


def stochastic_algorithm(selection_rule: SelectionRule) -> Algorithm:
    """Compile the search around a selection rule."""
    rule = inspect.unwrap(selection_rule)  # Also finds the function inside numba.njit.
    if not inspect.isfunction(rule):
        raise PonderError(
            f"selection_rule must be a plain function, which is compiled, not {rule!r:.80}. "
            "Give it its constants as default arguments or in a closure."
        )
    return _compile(rule)


@functools.cache
def _compile(selection_rule: SelectionRule) -> Algorithm:
    score_of = user_function(selection_rule)

    @inlined
    def choose(tree: Tree, settings: Settings, node: Record) -> int:
        head = tree.head
        scale = 1.0 / (head.high - head.low) if head.high - head.low > 1e-12 else 0.0
        best, best_score, n_ties = NONE, -math.inf, 0
        for index in edge_range(node):
            edge = tree.edges[index]
            quality = (edge.quality - head.low) * scale if edge.has_quality else 1.0
            prior = edge.prior if head.depth else tree.root_priors[index - node.first_edge]
            score = score_of(
                quality, float(prior), edge.visits, node.visits, settings.exploration_weight
            )
            wins, n_ties = beats(tree, score, best_score, n_ties)
            if wins:
                best, best_score = index, score
        return best

    @inlined
    def select(tree: Tree, settings: Settings) -> tuple[int, int]:
        head = tree.head
        if head.last_edge != NONE:
            descend(tree, head.last_edge, head.last_child)
            head.leaves_left -= head.last_was_new
            head.last_edge = NONE
        while head.leaves_left and can_descend(tree) and path_end(tree).n_edges:
            index = choose(tree, settings, path_end(tree))
            if _needs_sample(tree.edges[index]):
                return index, 1
            descend(tree, index, _known_child(tree, tree.edges[index]))
        return 0, 0

    return Algorithm(_add_root_noise, select, _backup, _decide)


@inlined
def _add_root_noise(tree: Tree, settings: Settings) -> None:
    root, weight = tree.nodes[tree.head.root], settings.root_noise_weight
    total = 0.0
    for rank in range(root.n_edges):
        noise = gamma(tree.stream, settings.root_noise_concentration) if weight else 0.0
        tree.root_priors[rank] = noise
        total += tree.root_priors[rank]
    for rank in range(root.n_edges):
        noise = tree.root_priors[rank] / total if total else 1.0 / root.n_edges
        prior = tree.edges[root.first_edge + rank].prior
        tree.root_priors[rank] = (1.0 - weight) * prior + weight * noise


@inlined
def _needs_sample(edge: Record) -> bool:
    if not edge.by_chance:
        return edge.n_outcomes == 0
    return edge.n_outcomes < OUTCOME_WIDENING * math.sqrt(edge.visits + 1)


@inlined
def _known_child(tree: Tree, edge: Record) -> int:
    """Draw one of an edge's outcomes, as often as the model gave it."""
    outcome = tree.outcomes[edge.first_outcome]
    if edge.n_outcomes > 1:
        remaining = integer(tree.stream, edge.n_samples) - outcome.count
        while remaining >= 0:
            outcome = tree.outcomes[outcome.next]
            remaining -= outcome.count
    return outcome.child


@inlined
def _backup(tree: Tree, settings: Settings) -> None:
    leaf = path_end(tree)
    if leaf.status == OPEN and leaf.n_edges == 0:  # No legal action, so no reward.
        leaf.value = 0.0
    for depth in range(tree.head.depth - 1, -1, -1):
        step = tree.path[depth]
        node = tree.nodes[step.node]
        node.visits += 1
        tree.edges[step.edge].visits += 1
        total = node.rating
        for index in edge_range(node):
            edge = tree.edges[index]
            # In a graph, other paths may have changed any of the children.
            if index == step.edge or (settings.graph_mode and edge.visits):
                _refresh(tree, settings, edge)
            total += edge.visits * edge.quality
        node.value = total / node.visits


@inlined
def _refresh(tree: Tree, settings: Settings, edge: Record) -> None:
    total, index = 0.0, edge.first_outcome
    while index != NONE:
        outcome = tree.outcomes[index]
        future = settings.discount * tree.nodes[outcome.child].value
        total += outcome.count * (outcome.reward + future)
        index = outcome.next
    if edge.n_samples:
        edge.quality = total if edge.n_samples == 1 else total / edge.n_samples
        edge.has_quality = True
        widen_range(tree, edge.quality)


@inlined
def _decide(
    tree: Tree, settings: Settings, qualities: Floats, histogram: Floats
) -> tuple[int, float]:
    root = tree.nodes[tree.head.root]
    most = 0
    for index in edge_range(root):
        edge = tree.edges[index]
        qualities[edge.action] = edge.quality if edge.has_quality else root.value
        histogram[edge.action] = edge.visits / (root.visits - 1)
        most = max(most, edge.visits)
    best, best_quality, n_ties = NONE, -math.inf, 0
    for index in edge_range(root):
        if tree.edges[index].visits == most:
            wins, n_ties = beats(tree, tree.edges[index].quality, best_quality, n_ties)
            if wins:
                best, best_quality = index, tree.edges[index].quality
    if settings.temperature:
        total = 0.0
        for index in edge_range(root):
            weight = (tree.edges[index].visits / most) ** (1.0 / settings.temperature)
            total += weight
            if uniform(tree.stream) * total < weight:
                best = index
    return best, best_quality
