"""A read-only copy of a search tree, for people and tools to look into."""

import dataclasses
from typing import Any

import numpy as np

from ponder.models.base import TERMINATED, TRUNCATED
from ponder.planners.tree.edge_actions import EdgeActions
from ponder.planners.tree.forest import NONE, Forest


@dataclasses.dataclass(frozen=True)
class OutcomeView:
    """A state that an action led to `count` times, with its mean reward."""

    child: "NodeView"
    reward: float
    count: int


@dataclasses.dataclass(frozen=True)
class EdgeView:
    """A legal action. `quality` is None until it has been tried or rated."""

    action: Any
    visits: int
    quality: float | None
    prior: float
    outcomes: tuple[OutcomeView, ...]


@dataclasses.dataclass(frozen=True)
class NodeView:
    """A state. `visits` counts its first rating; `index` is its own within the tree.

    In a game, its value and its edges' qualities are those of `player`, who is to move.
    `proven` says that its value is exact, or that a best-first search found a goal from it.
    """

    index: int
    value: float
    visits: int
    terminated: bool
    truncated: bool
    player: int
    proven: bool
    _tree: "TreeView" = dataclasses.field(repr=False)

    @property
    def edges(self) -> tuple[EdgeView, ...]:
        """The legal actions, in order, or those sampled from a `Box`."""
        return self._tree._edges_of(self.index)


class TreeView:
    """A search tree, or graph, as it was when the view was taken."""

    def __init__(self, forest: Forest, seat: int, states: np.ndarray, actions: EdgeActions) -> None:
        head = forest.heads[seat]
        self._nodes = forest.nodes[seat, : head["n_nodes"]].copy()
        self._edges = forest.edges[seat, : head["n_edges"]].copy()
        self._outcomes = forest.outcomes[seat, : head["n_outcomes"]].copy()
        self._states = states.copy()
        self._states.flags.writeable = False
        self._root, self._played = int(head["root"]), int(head["played"])
        self._actions = actions

    @property
    def n_nodes(self) -> int:
        """How many nodes are stored. A graph may hold some that the root cannot reach."""
        return len(self._nodes)

    @property
    def root(self) -> NodeView:
        """The real state."""
        return self._node(self._root)

    def state_of(self, node: NodeView) -> Any:
        """Return a node's state in the model's own form: a row, or a snapshot."""
        return self._states[node.index]

    def principal_line(self) -> list[EdgeView]:
        """Follow the best action and its commonest outcome from the root."""
        line: list[EdgeView] = []
        node, seen = self.root, set()
        while node.index not in seen and (rank := self.best_rank(node)) is not None:
            seen.add(node.index)
            line.append(node.edges[rank])
            node = line[-1].outcomes[0].child
        return line

    def best_rank(self, node: NodeView) -> int | None:
        """Return which of `node.edges` is best, or None if it has tried none.

        That is the most visited, unless a proven one is as good. Ties go to the action that was
        chosen, and then to the higher quality.
        """
        first, count = self._nodes[node.index][["first_edge", "n_edges"]].item()
        edges = self._edges[first : first + count]
        tried = np.flatnonzero((edges["visits"] > 0) & (edges["n_outcomes"] > 0)).tolist()
        visits, qualities, proven = (
            edges[name].tolist() for name in ("visits", "quality", "proven")
        )
        played = self._played - first
        usual = max(
            (rank for rank in tried if not proven[rank]),
            key=lambda rank: (visits[rank], rank == played, qualities[rank]),
            default=None,
        )
        sure = max(
            (rank for rank in tried if proven[rank]),
            key=lambda rank: (qualities[rank], rank == played),
            default=None,
        )
        if sure is None or usual is None:
            return usual if sure is None else sure
        return sure if self.root.proven or qualities[sure] >= qualities[usual] else usual

    def _node(self, index: int) -> NodeView:
        node = self._nodes[index]
        status = int(node["status"])
        return NodeView(
            index,
            float(node["value"]),
            int(node["visits"]),
            status == TERMINATED,
            status == TRUNCATED,
            int(node["player"]),
            bool(node["proven"]),
            self,
        )

    def _edges_of(self, index: int) -> tuple[EdgeView, ...]:
        first, count = self._nodes[index][["first_edge", "n_edges"]].item()
        edges = self._edges[first : first + count]
        if not count:
            return ()
        salts = np.full(count, self._nodes["salt"][index], np.int64)
        actions = self._actions.actions(salts, edges["action"].astype(np.int64)).tolist()
        return tuple(
            EdgeView(
                self._actions.decode(action),
                int(edge["visits"]),
                float(edge["quality"]) if edge["has_quality"] else None,
                float(edge["prior"]),
                self._outcomes_from(int(edge["first_outcome"])),
            )
            for edge, action in zip(edges, actions, strict=True)
        )

    def _outcomes_from(self, index: int) -> tuple[OutcomeView, ...]:
        outcomes = []
        while index != NONE:
            reward, child, count, index = self._outcomes[index].item()
            outcomes.append(OutcomeView(self._node(child), reward, count))
        return tuple(sorted(outcomes, key=lambda o: (-o.count, -o.child.visits)))
