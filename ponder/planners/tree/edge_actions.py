"""Which action of the model an edge stands for."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ponder._jit import inlined, kernel
from ponder.data.actions import Actions, ContinuousActions
from ponder.models.base import Floats, Ints
from ponder.streams import Stream, uniform

# The rows of a [5, action_size] array that describes a box of actions.
LOW, HIGH, MIDDLE, RADIUS, STRIDE = range(5)


class EdgeActions:
    """For discrete actions, an edge's number is its action's.

    Attributes:
        n: The most edges that a node has.
        box: For continuous actions, what `fill_sampled_action` needs to know of them.
    """

    def __init__(self, actions: Actions) -> None:
        self.n, self.decode = actions.n, actions.decode
        self.box = np.zeros((5, 1))

    def masks(self, given: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Turn a model's masks into one flag for each edge."""
        return given

    def actions(self, action_seeds: Ints, numbers: Ints) -> NDArray[Any]:
        """Return the action of edge `numbers[i]` of a node whose seed is `action_seeds[i]`."""
        return numbers


class SampledActions(EdgeActions):
    """Each node has its own `n` points of a `Box`, which follow from its `action_seed`.

    They are Roberts's low-discrepancy sequence under a random shift, so each is uniform, and
    those that progressive widening has opened so far cover the box evenly.
    """

    def __init__(self, actions: ContinuousActions, n: int) -> None:
        super().__init__(actions)
        self.n, self._blank = n, actions.blank
        root = 2.0  # Converges to the solution of x^(size + 1) = x + 1.
        for _ in range(50):
            root = (1 + root) ** (1 / (actions.size + 1))
        low, high = actions.low, actions.high
        rows = np.array([low, high, (high + low) / 2, (high - low) / 2], actions.dtype)
        self.box = np.vstack([rows, root ** -np.arange(1.0, actions.size + 1)])

    def masks(self, given: NDArray[np.bool_]) -> NDArray[np.bool_]:
        return np.ones((len(given), self.n), bool)

    def actions(self, action_seeds: Ints, numbers: Ints) -> NDArray[Any]:
        points = self._blank(len(action_seeds))
        _fill_sampled_actions(self.box, action_seeds, numbers, np.empty(1, np.uint64), points)
        return points


@inlined
def fill_sampled_action(
    box: Floats, action_seed: int, number: Any, stream: Stream, point: Any
) -> None:
    """Set `point` [action_size] to one of a node's actions. `stream` is scratch space."""
    stream[0] = action_seed
    for axis in range(len(point)):
        share = (uniform(stream) + number * box[STRIDE, axis]) % 1.0
        value = (2 * share - 1) * box[RADIUS, axis] + box[MIDDLE, axis]
        point[axis] = min(max(value, box[LOW, axis]), box[HIGH, axis])


@kernel
def _fill_sampled_actions(
    box: Floats, action_seeds: Ints, numbers: Ints, stream: Stream, points: NDArray[Any]
) -> None:
    for row in range(len(points)):
        fill_sampled_action(box, action_seeds[row], numbers[row], stream, points[row])


def edge_actions_for(actions: Actions, n_sampled: int) -> EdgeActions:
    """Pick the kind that suits the actions."""
    if isinstance(actions, ContinuousActions):
        return SampledActions(actions, n_sampled)
    return EdgeActions(actions)
