"""The general route: a loop in Python around compiled phases, each over a batch of trees.

A round is `advance`, a model step, `link`, a rating and `store_ratings`. The step and the rating
may yield. Trees need not be at the same pass: each runs on until it needs the model.
"""

import contextlib
from typing import TYPE_CHECKING, Any

import numpy as np

from ponder import streams
from ponder.data.outputs import read_output
from ponder.data.requests import Coroutine
from ponder.data.signatures import TensorSignature
from ponder.errors import PonderError
from ponder.models.base import Floats, Ints, Model, Positions, Seeds, max_batch_size
from ponder.planners.base import PassContext
from ponder.planners.determinism import DeterminismCheck
from ponder.planners.raters import is_built_in
from ponder.planners.tree import batches
from ponder.planners.tree.store import Choices, TreeStore

if TYPE_CHECKING:
    from ponder.planners.tree.planner import TreePlanner


class RoundsRoute:
    """Searches in any model, with any rater."""

    def __init__(
        self, planner: "TreePlanner", model: Model, store: TreeStore, check: DeterminismCheck | None
    ) -> None:
        self._planner, self._model, self._store, self._check = planner, model, store, check
        self._kernels = batches.kernels_for(planner.algorithm)
        self._settings = store.packed_settings[0]
        self._keyed = store.settings.graph_mode or store.settings.reuse_subtree
        self._spare = store.new_spare(1)
        max_jobs = len(model.envs) * store.n_lanes * store.width
        self._moves = np.empty((store.forest.nodes.size, 2), np.int64)
        self._jobs = np.empty((batches.N_JOB_FIELDS, max_jobs), np.int64)
        self._leaves = np.empty((batches.N_LEAF_FIELDS, max_jobs), np.int64)
        self._seeds = np.empty(max_jobs, np.uint64)
        self._nothing = np.empty((max_jobs, 0))

    def run(
        self, roots: Positions, each_pass: PassContext | None
    ) -> Coroutine[tuple[Choices, int]]:
        """Search from each root. Also returns the sum of the passes' depths."""
        forest, settings, seats = self._store.forest, self._settings, roots.seats
        states = self._store.states
        states = states.reshape(forest.nodes.size, *states.shape[2:])  # By slot.
        yield from self._place_roots(roots, states)
        self._kernels.prepare(forest, settings, seats)
        # Callbacks see one pass at a time, or one from each lane.
        total = self._planner.n_passes
        stride = self._store.n_lanes if each_pass else total
        for done in range(0, total, stride):
            n_passes = forest.heads["passes_left"][seats] = min(stride, total - done)
            with contextlib.ExitStack() as passes:
                for _ in range(n_passes if each_pass else 0):
                    passes.enter_context(each_pass())  # type: ignore[misc]
                yield from self._run_passes(seats, states)
        choices = self._store.blank_choices(len(seats))
        self._kernels.decide(forest, settings, seats, choices)
        return choices, int(forest.heads["total_depth"][seats].sum())

    def _place_roots(self, roots: Positions, states: Any) -> Coroutine[None]:
        store, is_new = self._store, np.empty(len(roots.seats), bool)
        n_moves = batches.place_roots(
            store.forest,
            self._spare,
            self._settings,
            (roots.seats, roots.keys, store.edges.masks(roots.masks), roots.players),
            self._model.horizons,
            is_new,
            self._moves,
        )
        sources, targets = self._moves[:n_moves].T
        states[targets] = states.take(sources, axis=0)
        nodes = store.forest.heads["root"][roots.seats]
        states[roots.seats * store.max_nodes + nodes] = roots.states
        if is_new.any():
            leaves = roots.take(is_new)
            seeds = streams.draw_seeds(store.forest.streams, leaves.seats)
            yield from self._rate(leaves, nodes[is_new], seeds)

    def _run_passes(self, seats: Ints, states: Any) -> Coroutine[None]:
        forest, settings, edges = self._store.forest, self._settings, self._store.edges
        jobs, leaves, size = self._jobs, self._leaves, max_batch_size(self._model)
        while n_jobs := self._kernels.advance(forest, settings, seats, jobs, self._seeds):
            for first in range(0, n_jobs, size):
                n = min(size, n_jobs - first)
                own, seeds = jobs[:, first : first + n], self._seeds[first : first + n]
                step = (
                    own[batches.SEAT],
                    own[batches.DEPTH],
                    states.take(own[batches.SLOT], axis=0),
                    edges.actions(own[batches.SALT], own[batches.ACTION]),
                    seeds,
                )
                reached = yield from self._model.step(*step, self._keyed)
                if self._check:
                    yield from self._check.inspect(step, reached)
                results = edges.masks(reached.masks), *reached[5:]
                n_leaves, n_ends = batches.link(
                    forest, settings, jobs, first, seeds, leaves, results
                )
                if n_leaves + n_ends == n:
                    states[own[batches.SLOT]] = reached.states
                else:
                    (new,) = np.nonzero(own[batches.SLOT] >= 0)
                    states[own[batches.SLOT, new]] = reached.states[new]
                if n_leaves:
                    if n_leaves < n:
                        reached = reached.take(leaves[batches.JOB, :n_leaves])
                    yield from self._rate(
                        reached, leaves[batches.NODE, :n_leaves], seeds[:n_leaves]
                    )

    def _rate(self, leaves: Positions, nodes: Ints, seeds: Seeds) -> Coroutine[None]:
        rater, n_actions = self._planner.rater, self._store.edges.n
        values, qualities, logits = yield from rater.rate(
            leaves, self._model, float(self._store.settings.discount), seeds
        )
        if values is None and qualities is None:
            raise PonderError(f"{type(rater).__name__} gave no values or qualities.")
        batches.store_ratings(
            self._store.forest,
            leaves.seats,
            nodes,
            self._read(values if values is None else values.reshape(-1, 1), 1, leaves),
            self._read(qualities, n_actions, leaves),
            self._read(logits, n_actions, leaves, logits=True),
        )

    def _read(
        self, rated: Floats | None, size: int, leaves: Positions, logits: bool = False
    ) -> Floats:
        if rated is None:
            return self._nothing
        if is_built_in(self._planner.rater):
            return rated  # It has checked its sources already.
        name = type(self._planner.rater).__name__
        return read_output(rated, TensorSignature((size,), logits=logits), leaves.seats, name)
