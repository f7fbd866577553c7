"""The phases of a search as kernels over a batch of trees, for the loop in Python."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ponder._jit import inlined, kernel
from ponder.models.base import TERMINATED, Floats, Ints, Seeds
from ponder.planners.tree.forest import NONE, Forest, Settings, Tree, tree_at
from ponder.planners.tree.phases import Algorithm, phases_of, rate_node, record_step
from ponder.planners.tree.reuse import place_root
from ponder.streams import new_seed

# The rows of a [N_JOB_FIELDS, max_jobs] array of model steps to take. A slot numbers a node
# across the forest.
SEAT, LANE, DEPTH, SLOT, SALT, ACTION, EDGE = range(N_JOB_FIELDS := 7)
# The rows of a [N_LEAF_FIELDS, max_jobs] array of new leaves to rate.
JOB, NODE = range(N_LEAF_FIELDS := 2)


class Kernels(NamedTuple):
    """An algorithm's phases, over a batch of trees."""

    prepare: Callable[..., None]
    advance: Callable[..., int]
    decide: Callable[..., None]


@functools.cache
def kernels_for(algorithm: Algorithm) -> Kernels:
    """Compile the batch loops around an algorithm."""
    begin_move, next_edges, end_move = phases_of(algorithm)

    @kernel
    def prepare(forest: Forest, settings: Settings, seats: Ints) -> None:
        for seat in seats:
            begin_move(tree_at(forest, seat, 0), settings)
            for walk in forest.walks[seat]:
                walk.is_under_way = False

    @kernel
    def advance(forest: Forest, settings: Settings, seats: Ints, jobs: Ints, seeds: Seeds) -> int:
        n_jobs, n_lanes = 0, forest.walks.shape[1]
        for seat in seats:
            # In a first sweep every lane backs up what it has learnt. In later ones, each that is
            # free begins one pass: more would let passes that need no model outrun the others.
            turn, n_before, head = 0, n_jobs, forest.heads[seat]
            while turn < 2 * n_lanes or (n_jobs == n_before and head.passes_left):
                lane, resumes = turn % n_lanes, turn < n_lanes
                tree, turn = tree_at(forest, seat, lane), turn + 1
                if tree.walk.is_under_way != resumes:
                    continue
                if resumes and n_lanes > 1:
                    _add_pending(tree, tree.walk.last_edge, -1)
                first, count = next_edges(tree, settings, 0 if resumes else 1)
                if count and n_lanes > 1:
                    _add_pending(tree, first, 1)
                for edge in range(first, first + count):
                    _write_job(tree, edge, jobs[:, n_jobs], seat, lane)
                    seeds[n_jobs] = new_seed(tree.stream)
                    n_jobs += 1
        return n_jobs

    @kernel
    def decide(forest: Forest, settings: Settings, seats: Ints, choices: Any) -> None:
        for row in range(len(seats)):
            end_move(tree_at(forest, seats[row], 0), settings, choices, row)

    return Kernels(prepare, advance, decide)


@inlined
def _write_job(tree: Tree, edge: int, job: Ints, seat: int, lane: int) -> None:
    node = tree.path[tree.walk.depth].node
    job[SEAT], job[LANE], job[DEPTH] = seat, lane, tree.walk.depth
    job[SLOT], job[SALT] = seat * len(tree.nodes) + node, tree.nodes[node].salt
    job[EDGE], job[ACTION] = edge, tree.edges[edge].action


@inlined
def _add_pending(tree: Tree, last_edge: int, change: int) -> None:
    """Count a paused pass on its edges, or cease to. Other lanes may have taken its marks."""
    tree.edges[last_edge].pending += change
    for depth in range(tree.walk.depth):
        tree.edges[tree.path[depth].edge].pending += change
    for depth in range(tree.walk.depth + 1):
        tree.nodes[tree.path[depth].node].mark = tree.walk.mark


@kernel
def place_roots(
    forest: Forest,
    spare: Forest,
    settings: Settings,
    roots: tuple[Any, ...],
    horizons: Ints,
    is_new: NDArray[np.bool_],
    moves: Ints,
) -> int:
    """Root each seat's tree at its real state, and set `is_new` [n] where that needs a rating.

    Lists the slots that were renumbered as rows (from, to) of `moves`, and returns their count.
    """
    seats, keys, masks, players = roots
    n_moves = 0
    for row in range(len(seats)):
        tree, offset = tree_at(forest, seats[row], 0), seats[row] * forest.nodes.shape[1]
        is_new[row], n_moved = place_root(
            tree, tree_at(spare, 0, 0), settings, keys[row], masks[row], moves[n_moves:, 0]
        )
        tree.head.horizon, tree.nodes[tree.head.root].player = horizons[seats[row]], players[row]
        for node in range(n_moved):
            moves[n_moves, 0] += offset
            moves[n_moves, 1] = offset + node
            n_moves += 1
    return n_moves


@kernel
def link(
    forest: Forest,
    settings: Settings,
    jobs: Ints,
    first: int,
    seeds: Seeds,
    leaves: Ints,
    steps: tuple[Any, ...],
) -> tuple[int, int]:
    """Attach the results of the jobs from `first` on, and count the new leaves and ends.

    The leaves need a rating. They are listed in `leaves`, with a seed each in `seeds`.
    `jobs[SLOT]` becomes the slot of each job's new node, or NONE if it led to a known one.
    """
    masks, keys, rewards, status, by_chance, players = steps
    n_leaves = n_ends = 0
    for row in range(len(keys)):
        job = first + row
        tree = tree_at(forest, jobs[SEAT, job], jobs[LANE, job])
        step = keys[row], rewards[row], status[row], by_chance[row], players[row]
        child = record_step(tree, settings, jobs[EDGE, job], masks[row], step)
        jobs[SLOT, job] = NONE if child == NONE else jobs[SEAT, job] * len(tree.nodes) + child
        if child != NONE and status[row] == TERMINATED:
            n_ends += 1
        elif child != NONE:
            leaves[JOB, n_leaves], leaves[NODE, n_leaves] = row, child
            seeds[n_leaves] = new_seed(tree.stream)
            n_leaves += 1
    return n_leaves, n_ends


@kernel
def store_ratings(
    forest: Forest, seats: Ints, nodes: Ints, values: Floats, qualities: Floats, logits: Floats
) -> None:
    """Rate `nodes[i]` of tree `seats[i]`. Each array is [n, size], or [n, 0]."""
    for row in range(len(seats)):
        tree = tree_at(forest, seats[row], 0)
        rate_node(tree, nodes[row], values[row], qualities[row], logits[row])
