"""MCTS with a selection rule such as PUCT."""

import functools
import math

from ponder._jit import inlined
from ponder.models.base import Floats
from ponder.planners.selection import SelectionRule, compiled_rule
from ponder.planners.tree.descent import backup, descent_by
from ponder.planners.tree.forest import NONE, Record, Settings, Tree, edge_range, open_edges
from ponder.planners.tree.phases import Algorithm, beats
from ponder.planners.tree.proofs import decide_by_proof, proving_backup
from ponder.streams import gamma, uniform


def stochastic_algorithms(selection_rule: SelectionRule) -> tuple[Algorithm, Algorithm]:
    """Compile the search around a selection rule, for one player and for two."""
    return _compile(compiled_rule(selection_rule))


@functools.cache
def _compile(score_of: SelectionRule) -> tuple[Algorithm, Algorithm]:
    @inlined
    def choose(tree: Tree, settings: Settings, node: Record, scale: float) -> int:
        low, at_root = tree.head.low, tree.walk.depth == 0
        best, best_score, n_ties = NONE, -math.inf, 0
        choices, parent_visits = open_edges(node, settings), node.visits
        # The open edges get all of the prior.
        share = node.n_edges / len(choices) if settings.widening_scale else 1.0
        untried = 1.0
        if scale and not settings.optimistic:
            untried = min(max((node.value - low) * scale, 0.0), 1.0)
        for index in choices:
            edge = tree.edges[index]
            if edge.proven:
                continue
            quality = (edge.quality - low) * scale if edge.has_quality else untried
            visits = edge.visits + edge.pending
            if edge.pending:  # Virtual loss: until they are back, they count as the worst.
                quality *= edge.visits / visits
            prior = tree.root_priors[index - node.first_edge] if at_root else edge.prior
            score = score_of(
                quality, prior * share, visits, parent_visits, settings.exploration_weight
            )
            if score == math.inf:  # Of the actions that must be tried, the best rated goes first.
                score = 1e300 * (1.0 + quality)
            wins, n_ties = beats(tree, score, best_score, n_ties)
            if wins:
                best, best_score = index, score
        return best

    alone = Algorithm(_add_root_noise, descent_by(choose), backup, _decide)
    return alone, alone._replace(backup=proving_backup, decide=_decide_in_game)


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
    """Go by the visits of the edges that are not proven."""
    root = tree.nodes[tree.head.root]
    most = n_visits = 0
    for index in edge_range(root):
        edge = tree.edges[index]
        qualities[edge.action] = edge.quality if edge.has_quality else root.value
        if not edge.proven:
            most, n_visits = max(most, edge.visits), n_visits + edge.visits
    best, best_quality, n_ties = NONE, -math.inf, 0
    for index in edge_range(root):
        edge = tree.edges[index]
        if edge.proven:
            continue
        histogram[edge.action] = edge.visits / max(n_visits, 1)
        if edge.visits == most:
            wins, n_ties = beats(tree, qualities[edge.action], best_quality, n_ties)
            if wins:
                best, best_quality = index, qualities[edge.action]
    if not n_visits:
        histogram[tree.edges[best].action] = 1.0
    elif settings.temperature:
        total = 0.0
        for index in edge_range(root):
            if not tree.edges[index].proven:
                weight = (tree.edges[index].visits / most) ** (1.0 / settings.temperature)
                total += weight
                if uniform(tree.stream) * total < weight:
                    best = index
    return best, best_quality


@inlined
def _decide_in_game(
    tree: Tree, settings: Settings, qualities: Floats, histogram: Floats
) -> tuple[int, float]:
    best, value = NONE, -math.inf
    if not tree.nodes[tree.head.root].proven:
        best, value = _decide(tree, settings, qualities, histogram)
    return decide_by_proof(tree, settings, best, value, qualities, histogram)
