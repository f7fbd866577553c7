"""The search loop itself in compiled code, for a compiled model and a dense network.

It calls the same phases as the loop in Python, in the same order, and so grows the
same trees. A round in Python costs more than the work that it does.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ponder._jit import inlined, kernel
from ponder.errors import PonderError, blame
from ponder.models.base import Floats, Ints, Seeds, env_fault
from ponder.models.compiled import CompiledModel
from ponder.networks.dense import DenseModel, Float32s, forward
from ponder.planners.raters import (
    LeafValueRater,
    NewLeafRater,
    PolicyValueNewLeafRater,
    QualityNetworkNewLeafRater,
)
from ponder.planners.tree import phases
from ponder.planners.tree.forest import Forest, Settings
from ponder.planners.tree.phases import ACTION, JOB, NODE, SEAT, SLOT

# For each rater that only reads the network: whether it gives values, qualities, logits.
_HEADS: dict[type, tuple[bool, bool, bool]] = {
    LeafValueRater: (True, False, False),
    QualityNetworkNewLeafRater: (False, True, False),
    PolicyValueNewLeafRater: (True, False, True),
}
_FINE, _BAD_ENV, _BAD_NETWORK = range(3)
_ROUNDS, _ROWS, _DRAWS = range(3)


def can_fuse(model: Any, rater: NewLeafRater) -> bool:
    """Tell whether only the network stands between this search and a compiled loop."""
    return (
        type(model) is CompiledModel and type(rater) in _HEADS and not model.actions.is_continuous
    )


class FusedLoop:
    """Runs all the passes of a move in one call."""

    def __init__(
        self, model: CompiledModel, rater: NewLeafRater, advance: Callable[..., int]
    ) -> None:
        self._model = model
        self._loop = _compile(advance, model.kernels.step)
        n_actions = model.actions.n
        sizes = np.multiply(_HEADS[type(rater)], (1, n_actions, n_actions)).tolist()
        self._shapes = tuple((size,) for size in sizes if size)
        self._ratings = tuple(np.empty((n_actions, size)) for size in sizes)
        self._steps: Any = None

    def fits(self, network: DenseModel) -> bool:
        """False for a mismatch, which the loop in Python then reports."""
        shape = self._model.envs[0].observation_space.shape
        return network.output_shapes == self._shapes and network.raw_shape == shape

    def run(
        self,
        network: DenseModel,
        forest: Forest,
        settings: Settings,
        seats: Ints,
        states: NDArray[Any],
        buffers: tuple[Ints, Seeds, Ints],
    ) -> bool:
        """Use up the trees' passes, and tell whether any step drew random numbers."""
        if self._steps is None:
            rows = np.zeros(len(self._ratings[0]), np.int64)
            self._steps = tuple(self._model.blank(rows, rows, states[rows]))
        counts = np.zeros(3, np.int64)
        fault, seat = self._loop(
            forest,
            settings,
            seats,
            states,
            buffers,
            self._model.params,
            self._steps,
            (*network.arrays, network.new_scratch(), np.float32(network.raw_scale)),
            self._ratings,
            counts,
        )
        network.count_use(int(counts[_ROUNDS]), int(counts[_ROWS]), self._steps[3][0])
        if fault == _BAD_ENV:
            raise env_fault("NaN or an infinite reward", seat)
        if fault == _BAD_NETWORK:
            error = PonderError("The network returned NaN or an infinite value.")
            raise blame(error, seat)
        return bool(counts[_DRAWS])


@inlined
def _copy(source: NDArray[Any], target: NDArray[Any]) -> None:
    for index in range(len(source)):
        target[index] = source[index]


@inlined
def _rate(
    network: tuple[Any, ...],
    observation: NDArray[Any],
    ratings: tuple[Floats, Floats, Floats],
    row: int,
) -> bool:
    """Fill one row of the ratings from the network, and tell whether it is usable."""
    program, weights, columns, scratch, scale = network
    for index in range(len(observation)):
        scratch[index] = np.float32(observation[index]) * scale
    forward(program, weights, scratch)
    column, usable = 0, True
    for head in range(3):
        for index in range(ratings[head].shape[1]):
            entry = ratings[head][row, index] = scratch[columns[column]]
            usable &= math.isfinite(entry) or (head == 2 and entry < 0)
            column += 1
    return usable


@functools.cache
def _compile(advance: Callable[..., int], step: Callable[..., int]) -> Callable[..., Any]:
    @kernel
    def loop(
        forest: Forest,
        settings: Settings,
        seats: Ints,
        states: NDArray[Any],
        buffers: tuple[Ints, Seeds, Ints],
        params: Any,
        steps: tuple[Any, ...],
        network: tuple[Ints, Float32s, Ints, Float32s, np.float32],
        ratings: tuple[Floats, Floats, Floats],
        counts: Ints,
    ) -> tuple[int, int]:
        jobs, seeds, leaves = buffers
        leaf_seats, _, reached, observations, masks, keys, rewards, status, drew, players = steps
        values, qualities, logits = ratings
        flat = observations.reshape(len(keys), observations.size // len(keys))
        for index in range(len(seats)):  # A tree at a time, so that it stays in the cache.
            block = seats[index : index + 1]
            while True:
                n = advance(forest, settings, block, jobs, seeds)
                if n == 0:
                    break
                for job in range(n):
                    _copy(states[jobs[SLOT, job]], reached[job])
                    flat[job][:] = 0
                results = masks, keys[:n], rewards, status, drew, players
                fields = (
                    reached[:n],
                    observations[:n],
                    masks,
                    keys,
                    rewards,
                    status,
                    drew,
                    players,
                )
                bad = step(params, jobs[ACTION], seeds, fields)
                if bad >= 0:
                    return _BAD_ENV, jobs[SEAT, bad]
                n_leaves = phases.link(forest, settings, jobs, seeds, leaves, results)
                for job in range(n):
                    _copy(reached[job], states[jobs[SLOT, job]])
                    counts[_DRAWS] += drew[job]
                for leaf in range(n_leaves):
                    leaf_seats[leaf] = jobs[SEAT, leaves[JOB, leaf]]
                    if not _rate(network, flat[leaves[JOB, leaf]], ratings, leaf):
                        return _BAD_NETWORK, leaf_seats[leaf]
                phases.store_ratings(
                    forest, leaf_seats[:n_leaves], leaves[NODE], values, qualities, logits
                )
                counts[_ROUNDS] += n_leaves > 0
                counts[_ROWS] += n_leaves
        return _FINE, 0

    return loop
