"""The tree of actions that led to a swarm's walkers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ponder._jit import kernel
from ponder.data.actions import Actions
from ponder.models.base import Ints

ROOT = 0


class Ancestry:
    """A node is an action, held for some steps. It always comes after its parent.

    Attributes:
        size: How many nodes are stored, the root included.
    """

    def __init__(self, actions: Actions) -> None:
        self._parents, self._n_steps = np.zeros(1, np.int64), np.zeros(1, np.int64)
        self._actions = actions.blank(1)
        self.size = self._size_when_pruned = 1

    def add(self, parents: Ints, actions: NDArray[Any], n_steps: Ints | int) -> Ints:
        """Give each of `parents` a child, and return the children."""
        start, stop = self.size, self.size + len(parents)
        if stop > len(self._parents):
            self._parents, self._n_steps, self._actions = (
                np.concatenate([column, np.empty((stop, *column.shape[1:]), column.dtype)])
                for column in (self._parents, self._n_steps, self._actions)
            )
        self._parents[start:stop], self._n_steps[start:stop] = parents, n_steps
        self._actions[start:stop] = actions
        self.size = stop
        return np.arange(start, stop)

    def add_line(self, actions: NDArray[Any]) -> int:
        """Store a whole history, [n_steps, ...], and return its last node."""
        line = np.append(ROOT, self.size + np.arange(len(actions)))
        self.add(line[:-1], actions, 1)
        return int(line[-1])

    def line_to(self, node: int) -> NDArray[Any]:
        """Return the action of every step from the root to `node`, [n_steps, ...]."""
        line = np.empty(node, np.int64)
        line = line[_trace(self._parents, node, line) :]
        return self._actions[line].repeat(self._n_steps[line], axis=0)

    def prune(self, kept_nodes: Sequence[Ints]) -> None:
        """Drop what leads to none of the nodes in these arrays, and renumber those in place.

        It waits until the tree has grown fourfold, which keeps the cost of a step constant.
        """
        if self.size < 4 * self._size_when_pruned:
            return
        needed = np.zeros(self.size, bool)
        needed[np.concatenate(kept_nodes)] = needed[ROOT] = True
        _mark_ancestors(self._parents, needed)
        kept = np.flatnonzero(needed)
        numbers = np.empty(self.size, np.int64)
        self.size = self._size_when_pruned = size = len(kept)
        numbers[kept] = np.arange(size)
        self._parents[:size] = numbers[self._parents[kept]]
        self._n_steps[:size], self._actions[:size] = self._n_steps[kept], self._actions[kept]
        for nodes in kept_nodes:
            nodes[:] = numbers[nodes]


@kernel
def _trace(parents: Ints, node: int, line: Ints) -> int:
    """Fill the end of `line` with the path to `node`, and return where it starts."""
    start = len(line)
    while node != ROOT:
        start -= 1
        line[start], node = node, parents[node]
    return start


@kernel
def _mark_ancestors(parents: Ints, needed: NDArray[np.bool_]) -> None:
    for node in range(len(needed) - 1, ROOT, -1):
        needed[parents[node]] |= needed[node]
