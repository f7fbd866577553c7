"""Gumbel search (Danihelka et al., 2022), which improves on its prior even with few passes.

The root samples actions without replacement by Gumbel noise, and shares the passes among
them by sequential halving. Below it, visits track the improved policy,
softmax(logits + σ(completed qualities)).
"""

import math
from typing import Any, NamedTuple

from ponder._jit import inlined
from ponder.models.base import Floats
from ponder.planners.tree.descent import backup, descent_by
from ponder.planners.tree.forest import (
    NONE,
    Record,
    Settings,
    Tree,
    edge_range,
    is_above,
    open_edges,
    unsigned,
)
from ponder.planners.tree.phases import Algorithm, beats
from ponder.streams import uniform

_LEAST_PRIOR = 1e-38  # Keeps the logit of an action with no mass finite.


class _Completion(NamedTuple):
    """What turns a node's qualities into σ: (quality, or `filler`, less `low`) × `gain`."""

    filler: float
    low: float
    gain: float


@inlined
def _prior(edge: Record) -> float:
    return max(float(edge.prior), _LEAST_PRIOR)


@inlined
def _complete(tree: Tree, settings: Settings, node: Record) -> _Completion:
    """An untried action is given the node's rating, mixed with the tried actions' qualities."""
    mass, total, most_visits, low, high, all_known = 0.0, 0.0, 0, math.inf, -math.inf, True
    for index in edge_range(node):
        edge = tree.edges[index]
        all_known &= edge.has_quality
        if edge.has_quality:
            mass += _prior(edge)
            total += _prior(edge) * edge.quality
            low, high = min(low, edge.quality), max(high, edge.quality)
            most_visits = max(most_visits, edge.visits)
    filler = node.rating
    if mass:
        filler = (filler + (node.visits - 1) * total / mass) / node.visits
    if not all_known:
        low, high = min(low, filler), max(high, filler)
    scale = settings.quality_scale * (settings.visit_offset + most_visits)
    return _Completion(filler, low, scale / (high - low) if is_above(high, low) else 0.0)


@inlined
def _quality(edge: Record, completion: Any) -> float:
    return edge.quality if edge.has_quality else completion.filler


@inlined
def _sigma(edge: Record, completion: Any) -> float:
    return (_quality(edge, completion) - completion.low) * completion.gain


@inlined
def _logit(edge: Record, completion: Any) -> float:
    """The edge's logit under the improved policy."""
    return math.log(_prior(edge)) + _sigma(edge, completion)


@inlined
def _log_total(tree: Tree, choices: range, completion: Any) -> float:
    top, total = -math.inf, 0.0
    for index in choices:
        logit = _logit(tree.edges[index], completion)
        if logit > top:
            top, total = logit, total * math.exp(top - logit) + 1.0
        else:
            total += math.exp(logit - top)
    return top + math.log(total)


@inlined
def _visits(edge: Record) -> int:
    """Passes that are still waiting count, so that the next goes elsewhere."""
    return edge.visits + edge.pending


@inlined
def _visits_due(n_considered: int, n_passes: int, n_done: int) -> int:
    """How many visits the action that sequential halving takes next has had so far."""
    if n_considered == 1:
        return n_done
    n_phases = visits = 0
    while 1 << n_phases < n_considered:
        n_phases += 1
    while True:
        each = max(1, n_passes // (n_phases * n_considered))
        if n_done < each * n_considered:
            return visits + n_done // n_considered
        n_done -= each * n_considered
        visits += each
        n_considered = max(2, n_considered // 2)


@inlined
def _best_at_root(tree: Tree, settings: Settings, root: Record, visits: int) -> int:
    """Among the edges with so many visits, the highest improved logit plus noise."""
    best, n_rivals = NONE, 0
    for index in edge_range(root):
        if _visits(tree.edges[index]) == visits:
            best, n_rivals = index, n_rivals + 1
    if n_rivals == 1:
        return best
    completion, best_score, n_ties = _complete(tree, settings, root), -math.inf, 0
    for index in edge_range(root):
        if _visits(tree.edges[index]) == visits:
            score = (
                _logit(tree.edges[index], completion) + tree.root_priors[index - root.first_edge]
            )
            wins, n_ties = beats(tree, score, best_score, n_ties)
            if wins:
                best, best_score = index, score
    return best


@inlined
def _draw_noise(tree: Tree, settings: Settings) -> None:
    for rank in range(tree.nodes[tree.head.root].n_edges):
        exponential = -math.log(1.0 - uniform(tree.stream))
        tree.root_priors[rank] = -settings.noise_scale * math.log(max(exponential, 1e-300))


@inlined
def _choose(tree: Tree, settings: Settings, node: Record, tree_scale: float) -> int:
    n_begun = node.visits
    for index in edge_range(node):
        n_begun += tree.edges[index].pending
    if tree.walk.depth == 0:
        n_considered = min(settings.max_considered_actions, node.n_edges)
        due = _visits_due(n_considered, settings.n_passes, n_begun - 1)
        return _best_at_root(tree, settings, node, due)
    completion, choices = _complete(tree, settings, node), open_edges(node, settings)
    # The improved policy is proportional to prior × exp(σ), which needs no logarithm.
    top, total = -math.inf, 0.0
    for index in choices:
        top = max(top, _sigma(tree.edges[index], completion))
    for index in choices:
        gap = _sigma(tree.edges[index], completion) - top
        weight = _prior(tree.edges[index]) * (math.exp(gap) if gap else 1.0)
        tree.weights[unsigned(index - node.first_edge)] = weight
        total += weight
    best, best_score, n_ties = NONE, -math.inf, 0
    for index in choices:
        weight = tree.weights[unsigned(index - node.first_edge)]
        score = weight * n_begun - _visits(tree.edges[index]) * total
        wins, n_ties = beats(tree, score, best_score, n_ties)
        if wins:
            best, best_score = index, score
    return best


@inlined
def _decide(
    tree: Tree, settings: Settings, qualities: Floats, histogram: Floats
) -> tuple[int, float]:
    root = tree.nodes[tree.head.root]
    completion = _complete(tree, settings, root)
    log_total = _log_total(tree, edge_range(root), completion)
    value, most_visits = 0.0, 0
    for index in edge_range(root):
        edge = tree.edges[index]
        qualities[edge.action] = _quality(edge, completion)
        histogram[edge.action] = math.exp(_logit(edge, completion) - log_total)
        value += histogram[edge.action] * qualities[edge.action]
        most_visits = max(most_visits, edge.visits)
    return _best_at_root(tree, settings, root, most_visits), value


GUMBEL = Algorithm(_draw_noise, descent_by(_choose), backup, _decide)
