"""One HTML file that shows an episode, and the search behind each move."""

import base64
import gzip
import heapq
import json
import re
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from ponder.agents import AgentCallback
from ponder.config.loading import Source
from ponder.data import Episode
from ponder.data.actions import DiscreteActions, can_number
from ponder.envs.layers import find_hook, layers_of, turn_reader
from ponder.envs.masks import legal_actions
from ponder.errors import PonderError, require_count
from ponder.planners import NodeView, TreeView
from ponder.runner.runs import open_runner
from ponder.viz.output import write_output
from ponder.viz.pictures import Pictures
from ponder.viz.watching import render, visiting, watch_episode

# Imagined states stop being drawn once a move's new pictures come to this size.
PICTURE_BYTES_PER_MOVE = 14_000
MAX_TEXT = 200


def trace(
    source: Source,
    output: Source,
    *,
    seed: int = 0,
    bindings: Sequence[str] = (),
    max_nodes: int = 400,
    max_pictures: int = 24,
) -> Episode:
    """Play one episode of a run or a config, write it as a page, and return it.

    Args:
        max_nodes: How many of each tree's nodes to keep, the most visited first.
        max_pictures: How many of those to draw, the principal line first. The others
            show their state as text.
    """
    require_count("max_nodes", max_nodes)
    require_count("max_pictures", max_pictures, minimum=0)
    if Path(output).suffix.lower() not in (".html", ".htm"):
        raise PonderError(f"Cannot write a trace to {output}: use .html.")
    recorder = _Recorder(max_nodes, max_pictures)
    with open_runner(source, bindings, seed) as runner:
        episode = watch_episode(runner.evaluator, recorder, seed, search=True)
    data = {
        "title": Path(source).resolve().name,
        "agent": type(recorder.agent).__name__,
        "return": _short(episode.return_),
        "ending": "truncated" if episode.truncated else "terminated",
        "moves": recorder.moves,
        "pictures": recorder.pictures.items,
    }
    write_output(output, _page(data).encode())
    return episode


def _page(data: dict[str, Any]) -> str:
    files = resources.files("ponder.viz")
    parts = {name: (files / f"viewer.{name}").read_text("utf-8") for name in ("html", "css", "js")}
    # With no "<" in it, no text of a user's can close the element that holds it.
    parts["data"] = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return re.sub(r"\{\{(\w+)\}\}", lambda slot: parts[slot[1]], parts["html"])


class _Recorder(AgentCallback):
    def __init__(self, max_nodes: int, max_pictures: int) -> None:
        self._max_nodes, self._max_pictures = max_nodes, max_pictures
        self.moves: list[dict[str, Any]] = []
        self.pictures = Pictures()

    def on_episode_begin(self, env: Any, observation: Any, epoch: int | None) -> None:
        self._env, self._is_game = env, turn_reader(env) is not None
        space = self.agent.action_space
        self._actions = DiscreteActions(space) if can_number(space) else None
        meanings = find_hook(layers_of(env), "get_action_meanings")
        names = list(meanings()) if meanings else []
        self._names = names if self._actions and len(names) == self._actions.n else None
        self._look(observation)

    def on_real_step(
        self, agent_info: dict[str, Any], action: Any, observation: Any, reward: float, done: bool
    ) -> None:
        info, before, mask = agent_info or {}, self._before, self._mask
        self._look(observation)  # First: planning would redraw the screen of some envs.
        move: dict[str, Any] = before | {"action": self._label(action), "reward": _short(reward)}
        if np.size(info.get("value", ())) == 1:
            move["value"] = _short(np.ravel(info["value"])[0])
        if (tree := getattr(self.agent, "last_tree", None)) is not None:
            move["tree"] = self._pack(tree, observation)
        elif self._actions is not None:
            move["choices"] = self._choices(info, self._actions, mask)
        self.moves.append(move)

    def _look(self, observation: Any) -> None:
        picture = self.pictures.add(render(self._env))
        self._before = {"picture": picture, "observation": _text(observation)}
        self._mask = self._actions and legal_actions(self._env, self._actions)

    def _label(self, action: Any) -> str:
        if self._names and self._actions:
            return str(self._names[self._actions.encode(action)])
        return _text(action)

    def _choices(self, info: dict[str, Any], actions: DiscreteActions, mask: Any) -> list[Any]:
        """List [label, share, quality] for each legal action, as far as they are reported."""
        shares: Any = info.get("action_histogram")
        qualities: Any = info.get("qualities")
        shares, qualities = (
            row if np.shape(row) == (actions.n,) else [None] * actions.n
            for row in (shares, qualities)
        )
        return [
            # An action that was never tried has only a placeholder for a quality.
            [
                self._label(actions.decode(a)),
                _short(shares[a]),
                None if shares[a] == 0 else _short(qualities[a]),
            ]
            for a in np.flatnonzero(mask).tolist()
        ]

    def _pack(self, tree: TreeView, observation: Any) -> str:
        """Compress a tree by itself, so that the page can unpack one move at a time."""
        kept = _most_visited(tree, self._max_nodes)
        numbers = {node.index: number for number, (node, _) in enumerate(kept)}
        principal = {edge.outcomes[0].child.index for edge in tree.principal_line()}
        by_interest = sorted((n for n, _ in kept[1:]), key=lambda n: n.index not in principal)
        pictures = self._draw(tree, by_interest, observation)
        nodes = [
            [
                _short(node.value),
                node.visits,
                self._note(node),
                tree.best_rank(node),
                pictures.get(node.index),
                _text(tree.state_of(node)),
                [
                    [
                        self._label(edge.action),
                        edge.visits,
                        _short(edge.quality),
                        round(edge.prior, 3),
                        [
                            [numbers.get(o.child.index), _short(o.reward), o.count]
                            for o in edge.outcomes
                        ],
                    ]
                    for edge in edges
                ],
            ]
            for node, edges in kept
        ]
        text = json.dumps(nodes, separators=(",", ":"))
        return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()

    def _note(self, node: NodeView) -> str:
        if node.terminated or node.truncated:
            return "terminated" if node.terminated else "truncated"
        return f"player {node.player} to move{', proven' * node.proven}" if self._is_game else ""

    def _draw(self, tree: TreeView, nodes: Sequence[NodeView], observation: Any) -> dict[int, Any]:
        if self._before["picture"] is None:
            return {}
        drawn, limit = {}, self.pictures.n_bytes + PICTURE_BYTES_PER_MOVE
        states = [tree.state_of(node) for node in nodes[: self._max_pictures]]
        with visiting(self.agent, states, observation) as envs:
            for node, env in zip(nodes, envs, strict=False):
                drawn[node.index] = self.pictures.add(render(env))
                if self.pictures.n_bytes > limit:
                    break
        return drawn


def _most_visited(tree: TreeView, limit: int) -> list[tuple[NodeView, Any]]:
    """List nodes with their edges: the root, its children, and then by visits."""
    kept: list[tuple[NodeView, Any]] = []
    frontier, seen = [((False, 0), tree.root.index, tree.root)], {tree.root.index}
    while frontier and len(kept) < limit:
        *_, node = heapq.heappop(frontier)
        kept.append((node, edges := node.edges))
        for edge in edges:
            for child in (outcome.child for outcome in edge.outcomes):
                if child.index not in seen:
                    seen.add(child.index)
                    rank = (len(kept) > 1, -min(edge.visits, child.visits))
                    heapq.heappush(frontier, (rank, child.index, child))
    return kept


def _short(number: Any) -> float | None:
    return float(f"{number:.4g}") if number is not None and np.isfinite(number) else None


def _text(value: Any) -> str:
    """Show a state, an observation or an action briefly."""
    while isinstance(value, list) and len(value) == 1:
        (value,) = value
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        if value.size > 16:
            return f"array of shape {value.shape}"
        numbers = ", ".join(
            f"{number:.3g}" if value.dtype.kind == "f" else f"{number:d}"
            for number in value.ravel().tolist()
        )
        return f"[{numbers}]" if value.ndim else numbers
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_text, value[:16]))})"[:MAX_TEXT]
    if isinstance(value, dict):
        shown = {} if "bit_generator" in value else value
        return ", ".join(f"{key}: {_text(part)}" for key, part in shown.items())[:MAX_TEXT]
    return "…" if isinstance(value, bytes) else str(value)[:MAX_TEXT]
