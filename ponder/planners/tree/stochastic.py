"""MCTS with a selection rule such as PUCT."""

import functools
import inspect
import math

from ponder._jit import inlined, user_function
from ponder.errors import PonderError
from ponder.models.base import Floats
from ponder.planners.selection import SelectionRule
from ponder.planners.tree.descent import backup, descent_by
from ponder.planners.tree.forest import NONE, Record, Settings, Tree, edge_range, open_edges
from ponder.planners.tree.phases import Algorithm, beats
from ponder.streams import gamma, uniform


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
        choices = open_edges(node, settings)
        share = node.n_edges / len(choices)  # The open edges get all of the prior.
        for index in choices:
            edge = tree.edges[index]
            quality = (edge.quality - head.low) * scale if edge.has_quality else 1.0
            prior = edge.prior if head.depth else tree.root_priors[index - node.first_edge]
            score = score_of(
                quality, prior * share, edge.visits, node.visits, settings.exploration_weight
            )
            wins, n_ties = beats(tree, score, best_score, n_ties)
            if wins:
                best, best_score = index, score
        return best

    return Algorithm(_add_root_noise, descent_by(choose), backup, _decide)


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
