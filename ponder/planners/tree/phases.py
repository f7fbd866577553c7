"""The compiled phases of the search loop, each run over a batch of trees.

A round of the loop is `advance`, a model step, `link`, a rating and `store_ratings`.
Trees need not be at the same pass: each runs on until it needs the model.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ponder._jit import inlined, kernel
from ponder.models.base import TERMINATED, Floats, Ints, Seeds
from ponder.planners.tree.forest import (
    NONE,
    Forest,
    Settings,
    Tree,
    add_node,
    add_outcome,
    begin_pass,
    edge_range,
    find_or_add_node,
    find_outcome,
    tree_at,
    widen_range,
)
from ponder.streams import integer, new_seed, scramble

# The rows of a [N_JOB_FIELDS, max_jobs] array of model steps to take.
SEAT, DEPTH, SLOT, ACTION, EDGE = range(N_JOB_FIELDS := 5)
# The rows of a [N_LEAF_FIELDS, max_jobs] array of new leaves to rate.
JOB, NODE = range(N_LEAF_FIELDS := 2)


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


class Kernels(NamedTuple):
    """An algorithm's phases, over a batch of trees."""

    prepare: Callable[..., None]
    advance: Callable[..., int]
    decide: Callable[..., None]


@functools.cache
def kernels_for(algorithm: Algorithm) -> Kernels:
    """Compile the batch loops around an algorithm."""
    prepare_one, select, backup, decide_one = algorithm

    @kernel
    def prepare(forest: Forest, settings: Settings, seats: Ints) -> None:
        for seat in seats:
            tree = tree_at(forest, seat)
            tree.head.total_depth = 0
            prepare_one(tree, settings)
            begin_pass(tree, settings)

    @kernel
    def advance(forest: Forest, settings: Settings, seats: Ints, jobs: Ints, seeds: Seeds) -> int:
        n_jobs = 0
        for seat in seats:
            tree = tree_at(forest, seat)
            head = tree.head
            while head.passes_left:
                first, count = select(tree, settings)
                for edge in range(first, first + count):
                    jobs[SEAT, n_jobs], jobs[DEPTH, n_jobs] = seat, head.depth
                    jobs[SLOT, n_jobs] = seat * len(tree.nodes) + tree.path[head.depth].node
                    jobs[ACTION, n_jobs] = tree.edges[edge].action
                    jobs[EDGE, n_jobs] = edge
                    seeds[n_jobs] = new_seed(tree.stream)
                    n_jobs += 1
                if count:
                    break
                backup(tree, settings)
                head.total_depth += head.depth
                head.passes_left -= 1
                begin_pass(tree, settings)
        return n_jobs

    @kernel
    def decide(
        forest: Forest,
        settings: Settings,
        seats: Ints,
        actions: Ints,
        values: Floats,
        qualities: Floats,
        histograms: Floats,
    ) -> None:
        for row in range(len(seats)):
            tree = tree_at(forest, seats[row])
            edge, values[row] = decide_one(tree, settings, qualities[row], histograms[row])
            tree.head.played, actions[row] = edge, tree.edges[edge].action

    return Kernels(prepare, advance, decide)


@inlined
def record_step(
    tree: Tree,
    settings: Settings,
    edge_index: int,
    mask: NDArray[np.bool_],
    key: int,
    reward: float,
    status: int,
    by_chance: bool,
) -> int:
    """Count one sample of an edge's outcome, and return the child."""
    head, edge = tree.head, tree.edges[edge_index]
    if settings.shares_by_depth:
        key ^= np.int64(scramble(np.uint64(head.depth + 1)))  # type: ignore[assignment]
    index = find_outcome(tree, edge, key, status)
    head.last_was_new = index == NONE
    if index == NONE and settings.graph_mode:
        index = add_outcome(tree, edge, find_or_add_node(tree, key, status, mask))
    elif index == NONE:
        index = add_outcome(tree, edge, add_node(tree, key, status, mask))
    outcome = tree.outcomes[index]
    outcome.count += 1
    outcome.reward += (reward - outcome.reward) / outcome.count
    edge.n_samples += 1
    edge.by_chance |= by_chance
    head.last_edge, head.last_child = edge_index, outcome.child
    return outcome.child


@kernel
def link(
    forest: Forest,
    settings: Settings,
    jobs: Ints,
    seeds: Seeds,
    leaves: Ints,
    steps: tuple[Any, ...],
) -> int:
    """Attach the jobs' results, and list the new leaves that need a rating.

    Leaves get a seed each in `seeds`. `jobs[SLOT]` becomes where to store each job's
    state: its new node's slot, or the spare one at the end if the node is not new.
    """
    masks, keys, rewards, status, by_chance, players = steps
    n_leaves = 0
    for job in range(len(keys)):
        tree = tree_at(forest, jobs[SEAT, job])
        n_nodes = tree.head.n_nodes
        child = record_step(
            tree,
            settings,
            jobs[EDGE, job],
            masks[job],
            keys[job],
            rewards[job],
            status[job],
            by_chance[job],
        )
        if child < n_nodes:
            jobs[SLOT, job] = forest.nodes.size
            continue
        jobs[SLOT, job] = jobs[SEAT, job] * len(tree.nodes) + child
        tree.nodes[child].player = players[job]
        if status[job] != TERMINATED:
            leaves[JOB, n_leaves], leaves[NODE, n_leaves] = job, child
            seeds[n_leaves] = new_seed(tree.stream)
            n_leaves += 1
    return n_leaves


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


@kernel
def store_ratings(
    forest: Forest, seats: Ints, nodes: Ints, values: Floats, qualities: Floats, logits: Floats
) -> None:
    """Rate `nodes[i]` of tree `seats[i]`. Each array is [n, size], or [n, 0]."""
    for row in range(len(seats)):
        tree = tree_at(forest, seats[row])
        rate_node(tree, nodes[row], values[row], qualities[row], logits[row])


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
