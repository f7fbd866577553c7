"""The phases of a search, each over one tree. Every route is built from these."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ponder._jit import inlined
from ponder.models.base import Floats
from ponder.planners.tree.forest import (
    NONE,
    Settings,
    Tree,
    add_outcome,
    begin_pass,
    edge_range,
    find_outcome,
    key_at,
    list_edges,
    node_for,
    widen_range,
)
from ponder.streams import integer


class Algorithm(NamedTuple):
    """What sets one tree search apart: compiled functions of `(tree, settings)`.

    Attributes:
        prepare: Readies a rated root for a move's passes.
        select: Extends the pass. Returns the range of the edges to step, as `(first,
            count)`, and is called again once they are; a count of 0 ends the pass.
        backup: Folds the finished pass into the nodes on its path.
        decide: Also given `qualities` and `histogram`, both [n_actions], to fill for
            the legal actions. Returns the root edge to play and the root's value.
    """

    prepare: Callable[..., None]
    select: Callable[..., tuple[int, int]]
    backup: Callable[..., None]
    decide: Callable[..., tuple[int, float]]


class TreePhases(NamedTuple):
    """An algorithm's phases, over one tree.

    Attributes:
        begin_move: Readies a rated root.
        next_edges: Runs a lane's passes until one needs the model, and returns the edges to step
            as `select` does. It goes on with the one under way, and begins at most `n_new` others.
        end_move: Fills one row of a `Choices`.
    """

    begin_move: Callable[..., None]
    next_edges: Callable[..., tuple[int, int]]
    end_move: Callable[..., None]


@functools.cache
def phases_of(algorithm: Algorithm) -> TreePhases:
    """Compile what every route does around an algorithm."""
    prepare, select, backup, decide = algorithm

    @inlined
    def begin_move(tree: Tree, settings: Settings) -> None:
        tree.head.total_depth = 0
        prepare(tree, settings)

    @inlined
    def next_edges(tree: Tree, settings: Settings, n_new: int) -> tuple[int, int]:
        head, walk = tree.head, tree.walk
        while walk.is_under_way or (n_new and head.passes_left):
            if not walk.is_under_way:
                head.passes_left, n_new, walk.is_under_way = head.passes_left - 1, n_new - 1, True
                begin_pass(tree, settings)
            first, count = select(tree, settings)
            if count:
                return first, count
            backup(tree, settings)
            head.total_depth, walk.is_under_way = head.total_depth + walk.depth, False
        return 0, 0

    @inlined
    def end_move(tree: Tree, settings: Settings, choices: Any, row: int) -> None:
        qualities, histogram = choices.qualities[row], choices.histograms[row]
        for action in range(len(qualities)):
            qualities[action], histogram[action] = math.inf, 0.0
        begin_pass(tree, settings)  # Leaves only the root marked.
        edge, choices.values[row] = decide(tree, settings, qualities, histogram)
        tree.head.played, choices.numbers[row] = edge, tree.edges[edge].action
        choices.salts[row] = tree.nodes[tree.head.root].salt
        # Qualities are training targets, so illegal actions need a finite one too.
        worst = math.inf
        for action in range(len(qualities)):
            worst = min(worst, qualities[action])
        for action in range(len(qualities)):
            qualities[action] = worst if qualities[action] == math.inf else qualities[action]

    return TreePhases(begin_move, next_edges, end_move)


@inlined
def record_step(
    tree: Tree, settings: Settings, edge_index: int, mask: NDArray[np.bool_], step: tuple[Any, ...]
) -> int:
    """Count one sample of an edge's outcome. Returns the child if it is a new node, or NONE."""
    key, reward, status, by_chance, player = step
    n_nodes = tree.head.n_nodes
    walk, edge = tree.walk, tree.edges[edge_index]
    key = key_at(tree, settings, key, walk.depth + 1)
    index = find_outcome(tree, edge, key, status)
    walk.last_was_new = index == NONE
    if index == NONE:
        index = add_outcome(tree, edge, node_for(tree, settings, key, status))
    outcome = tree.outcomes[index]
    if walk.wants_edges or not settings.lazy_edges:
        list_edges(tree, tree.nodes[outcome.child], mask)
    outcome.count += 1
    outcome.reward += (reward - outcome.reward) / outcome.count
    edge.n_samples += 1
    edge.by_chance |= by_chance
    walk.last_edge, walk.last_child = edge_index, outcome.child
    if outcome.child < n_nodes:
        return NONE
    tree.nodes[outcome.child].player = player
    return outcome.child


@inlined
def rate_node(tree: Tree, index: int, value: Floats, qualities: Floats, logits: Floats) -> None:
    """Store one leaf's rating. Whatever the rater did not give is empty."""
    node = tree.nodes[index]
    best, top_logit = -math.inf, -math.inf
    for edge_index in edge_range(node):
        edge = tree.edges[edge_index]
        if len(qualities):
            edge.quality, edge.has_quality = qualities[edge.action], True
            widen_range(tree, edge.quality)
            best = max(best, edge.quality)
        if len(logits):
            top_logit = max(top_logit, logits[edge.action])
    node.value = node.rating = value[0] if len(value) else best if node.n_edges else 0.0

    total = 0.0
    for edge_index in edge_range(node):
        edge = tree.edges[edge_index]
        # No logits, or no mass on any legal action: the prior is uniform.
        gap = logits[edge.action] - top_logit if top_logit > -math.inf else 0.0
        edge.prior = math.exp(gap) if gap else 1.0
        total += edge.prior
    for edge_index in edge_range(node):
        tree.edges[edge_index].prior /= total


@inlined
def beats(tree: Tree, score: float, best: float, n_ties: int) -> tuple[bool, int]:
    """Tell whether a score replaces the best so far, breaking ties at random.

    `n_ties` counts the candidates that share `best`; its next value is returned too.
    """
    if score > best or n_ties == 0:
        return True, 1
    if score == best:
        return integer(tree.stream, n_ties + 1) == 0, n_ties + 1
    return False, n_ties
