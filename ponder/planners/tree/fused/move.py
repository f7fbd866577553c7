"""One tree's whole move as one function, which a CPU thread or a GPU thread runs.

It calls the same phases as the loop in Python, and draws from the tree's stream in the same
order, so it grows the same tree.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ponder._jit import inlined
from ponder.models.base import OPEN, TERMINATED
from ponder.models.compiled_steps import Steps, copy_row, has_nan
from ponder.models.keys import hash_row
from ponder.planners.tree.edge_actions import fill_sampled_action
from ponder.planners.tree.forest import NONE, Record, Settings, Tree, tree_at
from ponder.planners.tree.fused.task import BAD_ENV, FINE, Spares, Task, Work, World
from ponder.planners.tree.phases import Algorithm, phases_of, rate_node, record_step
from ponder.planners.tree.reuse import place_root
from ponder.streams import new_seed

MoveFunction = Callable[[Task, int, Work, Spares, int], None]


@functools.cache
def move_function(
    algorithm: Algorithm, steps: Steps, rate: Callable[..., Any], continuous: bool
) -> MoveFunction:
    """Compile `search_move(task, row, work, spares, spare_row)`."""
    begin_move, next_edges, end_move = phases_of(algorithm)
    expand, fill_mask = _expanding(steps, continuous), steps.fill_mask

    @inlined
    def search_move(task: Task, row: int, work: Work, spares: Spares, spare_row: int) -> None:
        settings, world, roots, report = task.settings, task.world, task.roots, task.reports[row]
        tree = tree_at(task.trees.forest, roots.seats[row], 0)
        states, head = task.trees.states[roots.seats[row]], tree.head
        copy_row(roots.states[row], work.state)
        fill_mask(work.state, world.params, work.mask)
        origins, kept = spares.origins[spare_row], spares.states[spare_row]
        spare = tree_at(spares.forest, spare_row, 0)
        is_new, n_moved = place_root(tree, spare, settings, roots.keys[row], work.mask, origins)
        for node in range(n_moved):
            copy_row(states[origins[node]], kept[node])
        for node in range(n_moved):
            copy_row(kept[node], states[node])
        copy_row(work.state, states[head.root])
        head.horizon, tree.nodes[head.root].player = roots.horizons[row], roots.players[row]
        head.passes_left, tree.walk.is_under_way = settings.n_passes, False
        report.fault, report.n_rows, report.n_draws = FINE, 0, 0

        # A turn rates a leaf and steps an edge. With one call of each, the kernel stays small.
        leaf, depth, has_begun = head.root if is_new else NONE, 0, False
        first = edge = stop = 0
        while report.fault == FINE:
            if leaf != NONE:
                work.streams[0] = new_seed(tree.stream)
                a, b, c = rate(world, work, report, head.horizon - depth, settings.discount)
                if report.fault != FINE:
                    return
                ratings = work.ratings
                rate_node(tree, leaf, ratings[:a], ratings[a : a + b], ratings[a + b : a + b + c])
            if not has_begun:
                begin_move(tree, settings)
                has_begun = True
            if edge == stop:
                first, count = next_edges(tree, settings, True)
                if count == 0:
                    _, _, qualities, histograms = choices = task.choices
                    choices.numbers[row], choices.values[row] = end_move(
                        tree, settings, qualities[row], histograms[row]
                    )
                    report.total_depth = head.total_depth
                    return
                edge, stop, depth = first, first + count, tree.walk.depth + 1
                for rank in range(count):
                    work.seeds[rank] = new_seed(tree.stream)
            leaf = expand(tree, settings, states, world, work, report, edge, edge - first)
            edge += 1

    return search_move


@functools.cache
def _expanding(steps: Steps, continuous: bool) -> Callable[..., int]:
    take, _, fill_mask, player_to_move, _ = steps

    @inlined
    def expand(
        tree: Tree,
        settings: Settings,
        states: Any,
        world: World,
        work: Work,
        report: Record,
        edge: int,
        rank: int,
    ) -> int:
        """Step an edge into `work.state`. Returns its child if that needs a rating, or NONE."""
        parent, state, params = tree.path[tree.walk.depth].node, work.state, world.params
        number, seed, stream = np.int64(tree.edges[edge].action), work.seeds[rank], work.streams[2:]
        if continuous:
            fill_sampled_action(world.box, tree.nodes[parent].salt, number, stream, work.point)
        copy_row(states[parent], state)
        stream[0] = seed
        reward, ended = take(state, number, work.point, params, stream)
        if not math.isfinite(reward) or (ended and has_nan(state)):
            report.fault = BAD_ENV
        by_chance = stream[0] != seed
        report.n_draws += by_chance
        fill_mask(state, params, work.mask)
        key = hash_row(state) if by_chance or settings.graph_mode or settings.reuse_subtree else 0
        status, player = np.int8(TERMINATED if ended else OPEN), player_to_move(state, params)
        step = key, np.float64(reward), status, by_chance, np.int8(player)
        child = record_step(tree, settings, edge, work.mask, step)
        if child != NONE:
            copy_row(state, states[child])
        return NONE if ended else child

    return expand
