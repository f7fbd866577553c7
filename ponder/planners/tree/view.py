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
    """A state. `visits` counts its first rating; `index` is its own within the tree."""

    index: int
    value: float
    visits: int
    terminated: bool
    truncated: bool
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
        """Follow the most visited action and its commonest outcome from the root.

        Ties go to the action that was chosen, and then to the higher quality.
        """
        line: list[EdgeView] = []
        node, seen = self.root, set()
        while node.index not in seen:
            seen.add(node.index)
            first = int(self._nodes[node.index]["first_edge"])
            ranks = {
                (edge.visits, index == self._played, edge.quality, -index): edge
                for index, edge in enumerate(node.edges, first)
                if edge.visits and edge.outcomes
            }
            if not ranks:
                break
            line.append(ranks[max(ranks)])
            node = line[-1].outcomes[0].child
        return line

    def _node(self, index: int) -> NodeView:
        node = self._nodes[index]
        status = int(node["status"])
        return NodeView(
            index,
            float(node["value"]),
            int(node["visits"]),
            status == TERMINATED,
            status == TRUNCATED,
            self,
        )

    def _edges_of(self, index: int) -> tuple[EdgeView, ...]:
        first, count = self._nodes[index][["first_edge", "n_edges"]].item()
        edges = self._edges[first : first + count]
        if not count:
            return ()
        actions = self._actions.actions(self._nodes, [index] * count, edges["action"]).tolist()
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
