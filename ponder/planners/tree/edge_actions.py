"""Which action of the model an edge stands for."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ponder import streams
from ponder.data.actions import Actions, ContinuousActions
from ponder.models.base import Ints


class EdgeActions:
    """For discrete actions, an edge's number is its action's.

    Attributes:
        n: The most edges that a node has.
    """

    def __init__(self, actions: Actions) -> None:
        self.n, self.decode = actions.n, actions.decode

    def masks(self, given: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Turn a model's masks into one flag for each edge."""
        return given

    def actions(self, nodes: NDArray[Any], indices: Any, numbers: Ints) -> NDArray[Any]:
        """Return the action of edge `numbers[i]` of node `nodes[indices[i]]`."""
        return numbers


class SampledActions(EdgeActions):
    """Each node has its own `n` points of a `Box`, which follow from its salt.

    They are Roberts's low-discrepancy sequence under a random shift, so each is uniform, and
    those that progressive widening has opened so far cover the box evenly.
    """

    def __init__(self, actions: ContinuousActions, n: int) -> None:
        super().__init__(actions)
        self.n, self._box = n, actions
        root = 2.0  # Converges to the solution of x^(size + 1) = x + 1.
        for _ in range(50):
            root = (1 + root) ** (1 / (actions.size + 1))
        self._strides = root ** -np.arange(1.0, actions.size + 1)

    def masks(self, given: NDArray[np.bool_]) -> NDArray[np.bool_]:
        return np.ones((len(given), self.n), bool)

    def actions(self, nodes: NDArray[Any], indices: Any, numbers: Ints) -> NDArray[Any]:
        salts = nodes["salt"][indices].astype(np.uint64)
        shifts = streams.draw_uniforms(salts, np.arange(len(salts)).repeat(self._box.size))
        shares = (shifts.reshape(len(salts), -1) + numbers[:, None] * self._strides) % 1
        return self._box.from_unit(2 * shares - 1)


def edge_actions_for(actions: Actions, n_sampled: int) -> EdgeActions:
    """Pick the kind that suits the actions."""
    if isinstance(actions, ContinuousActions):
        return SampledActions(actions, n_sampled)
    return EdgeActions(actions)
