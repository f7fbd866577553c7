"""The search loop that every tree algorithm shares."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space

from ponder import streams
from ponder.data.actions import Actions
from ponder.data.outputs import read_output
from ponder.data.requests import Coroutine
from ponder.data.signatures import VALUE, NetworkSignature, TensorSignature
from ponder.envs.stack import max_return_of
from ponder.errors import PonderError, require_count, require_flag, require_memory, require_range
from ponder.models.base import Floats, Ints, Model, Positions, Seeds
from ponder.models.compiled import CompiledModel
from ponder.networks.dense import DenseModel
from ponder.planners.base import Decisions, PassContext, Planner, Search
from ponder.planners.determinism import DeterminismCheck
from ponder.planners.raters import NewLeafRater
from ponder.planners.rating_functions import FunctionRater
from ponder.planners.tree import phases
from ponder.planners.tree.deterministic import DETERMINISTIC
from ponder.planners.tree.edge_actions import edge_actions_for
from ponder.planners.tree.forest import Settings, new_forest, tree_layout
from ponder.planners.tree.fused import FusedLoop, can_fuse
from ponder.planners.tree.reuse import place_roots
from ponder.planners.tree.view import TreeView

# The default size of a tree, in moves' worth of nodes, and the least for a graph.
MOVES_KEPT = 4
MIN_GRAPH_NODES = 8192


@dataclasses.dataclass(frozen=True)
class TreePlanner(Planner):
    """A tree search.

    Attributes:
        deterministic: Whether the algorithm expands every action at once, and takes
            one sample of each for the truth.
        max_nodes: The size of each tree, or None for a default.
        n_sampled_actions: How many edges a node has if the actions are continuous.
        looks_once: Whether its one pass must compare all of the root's children.
        game_algorithm: What takes the place of `algorithm` for two players, if anything can.
    """

    algorithm: phases.Algorithm
    rater: NewLeafRater
    settings: Settings
    n_passes: int
    deterministic: bool = False
    max_nodes: int | None = None
    n_sampled_actions: int = 16
    looks_once: bool = False
    game_algorithm: phases.Algorithm | None = None

    def __post_init__(self) -> None:
        require_count("n_passes", self.n_passes)
        require_count("n_leaves_to_expand", self.settings.n_leaves_to_expand)
        require_count("n_sampled_actions", self.n_sampled_actions)
        require_range("widening_scale", self.settings.widening_scale, 0)
        require_range("widening_exponent", self.settings.widening_exponent, 0, 1)
        require_range("discount", self.settings.discount, 0, 1)
        for flag in ("graph_mode", "reuse_subtree", "avoid_loops", "optimistic"):
            require_flag(flag, getattr(self.settings, flag))
        if self.max_nodes is not None:
            require_count("max_nodes", self.max_nodes)

    @property
    def plays_games(self) -> bool:
        return self.game_algorithm is not None

    def require_suited(self, actions: Actions) -> None:
        by_action = self.rater.network_output(2) not in (None, VALUE)
        if actions.is_continuous and (by_action or isinstance(self.rater, FunctionRater)):
            name = "rate_new_leaves_fn" if not by_action else type(self.rater).__name__
            raise PonderError(
                f"{name} rates each action, so it cannot search {actions.space}. Use "
                "RolloutNewLeafRater or ValueNetworkNewLeafRater."
            )

    def network_signature(
        self, observation_space: Space[Any], action_space: Space[Any]
    ) -> NetworkSignature | None:
        return self.rater.network_signature(observation_space, action_space)

    def start(self, model: Model) -> "TreeSearch":
        if model.is_game and self.game_algorithm:
            if model.actions.is_continuous:
                raise PonderError(f"A game needs discrete actions, not {model.actions.space}.")
            settings = self.settings._replace(max_return=max_return_of(model.envs[0]))
            if settings.graph_mode:  # Proofs must not run round a cycle, or past the time limit.
                settings = settings._replace(shares_by_depth=True, reuse_subtree=False)
            game = dataclasses.replace(self, algorithm=self.game_algorithm, settings=settings)
            return TreeSearch(game, model)
        if self.looks_once and model.actions.is_continuous:  # No rater lists these children.
            expanding = dataclasses.replace(self, algorithm=DETERMINISTIC, deterministic=True)
            return TreeSearch(expanding, model)
        return TreeSearch(self, model)


class TreeSearch(Search):
    """A forest with one tree for each of a model's seats."""

    def __init__(self, planner: TreePlanner, model: Model) -> None:
        super().__init__(model)
        self._planner = planner
        self._kernels = phases.kernels_for(planner.algorithm)
        self._edges = edge_actions_for(model.actions, planner.n_sampled_actions)
        n_trees, n_actions = len(model.envs), self._edges.n
        width = n_actions if planner.deterministic else 1
        per_move = 1 + planner.n_passes * planner.settings.n_leaves_to_expand * width
        settings = planner.settings._replace(nodes_per_move=per_move, n_passes=planner.n_passes)
        if not model.actions.is_continuous:
            settings = settings._replace(widening_scale=0)
        # Each field gets its declared type, so that kernels are compiled only once.
        self._settings = Settings._make(
            kind(value)
            for kind, value in zip(Settings.__annotations__.values(), settings, strict=True)
        )
        self._max_nodes = _tree_size(planner, per_move)
        size = self._max_nodes, n_actions, self._settings.graph_mode
        tree_bytes = sum(math.prod(s) * kind.itemsize for s, kind in tree_layout(*size))
        require_memory(
            f"A search of {n_trees} trees of {self._max_nodes:,} nodes",
            (n_trees + 1) * tree_bytes,
            "Lower n_passes, max_nodes or n_envs.",
        )
        self._forest = new_forest(self.streams, *size)
        self._spare = new_forest(np.zeros(1, np.uint64), *size)
        self._states: Any = None  # [n_trees * max_nodes + 1, ...]
        self._moves = np.empty((n_trees * self._max_nodes, 2), np.int64)
        self._jobs = np.empty((phases.N_JOB_FIELDS, n_trees * width), np.int64)
        self._leaves = np.empty((phases.N_LEAF_FIELDS, n_trees * width), np.int64)
        self._seeds = np.empty(n_trees * width, np.uint64)
        self._nothing = np.empty((n_trees * width, 0))
        self._check = (
            DeterminismCheck(model) if planner.deterministic and not planner.looks_once else None
        )
        self._fused: FusedLoop | None = None

    def offer_network(self, dense_model: Callable[[], DenseModel | None]) -> None:
        if can_fuse(self.model, self._planner.rater):
            assert isinstance(self.model, CompiledModel)
            self._fused = FusedLoop(self.model, self._planner.rater, self._kernels.advance)
            self._dense_model = dense_model

    def begin_episode(self, seat: int, seed: int) -> None:
        super().begin_episode(seat, seed)
        self._forest.heads["n_nodes"][seat] = 0

    def view(self, seat: int) -> TreeView | None:
        """Copy a seat's latest tree, if it has one."""
        head = self._forest.heads[seat]
        if not head["n_nodes"]:
            return None
        states = self._states[seat * self._max_nodes :][: head["n_nodes"]]
        return TreeView(self._forest, seat, states, self._edges)

    def plan(self, roots: Positions, each_pass: PassContext | None = None) -> Coroutine[Decisions]:
        seats, heads, n_passes = roots.seats, self._forest.heads, self._planner.n_passes
        try:
            yield from self._place_roots(roots)
            self._kernels.prepare(self._forest, self._settings, seats)
            for _ in range(n_passes if each_pass else 1):
                heads["passes_left"][seats] = 1 if each_pass else n_passes
                with each_pass() if each_pass else contextlib.nullcontext():
                    if not self._run_compiled(seats):
                        yield from self._run_passes(seats)
        except BaseException:
            heads["n_nodes"][seats] = 0  # Leaves that were never rated must not last.
            raise
        self.n_passes += n_passes * len(seats)
        self.total_depth += int(heads["total_depth"][seats].sum())
        return self._decide(roots)

    def _place_roots(self, roots: Positions) -> Coroutine[None]:
        if self._states is None:
            shape = (self._forest.nodes.size + 1, *roots.states.shape[1:])
            require_memory(
                "The states in the search trees",
                math.prod(shape) * roots.states.itemsize,
                "Lower n_passes, max_nodes or n_envs.",
            )
            self._states = np.empty(shape, roots.states.dtype)
        is_new = np.empty(len(roots.seats), bool)
        n_moves = place_roots(
            self._forest,
            self._spare,
            self._settings,
            roots.seats,
            roots.keys,
            self._edges.masks(roots.masks),
            self.model.horizons,
            is_new,
            self._moves,
        )
        sources, targets = self._moves[:n_moves].T
        self._states[targets] = self._states.take(sources, axis=0)
        nodes = self._forest.heads["root"][roots.seats]
        self._states[roots.seats * self._max_nodes + nodes] = roots.states
        if self.model.is_game:
            self._forest.nodes["player"][roots.seats, nodes] = roots.players
        if is_new.any():
            leaves = roots.take(is_new)
            seeds = streams.draw_seeds(self.streams, leaves.seats)
            yield from self._rate(leaves, nodes[is_new], seeds)

    def _run_compiled(self, seats: Ints) -> bool:
        """Run the passes in one kernel if that can be done, and tell whether it was."""
        if self._fused is None or (self._check and self._check.wants_to_look()):
            return False
        if (network := self._dense_model()) is None or not self._fused.fits(network):
            return False
        buffers = self._jobs, self._seeds, self._leaves
        drew = self._fused.run(network, self._forest, self._settings, seats, self._states, buffers)
        if drew and self._check:
            self._check.note_draws()
        return True

    def _run_passes(self, seats: Ints) -> Coroutine[None]:
        forest, settings, states = self._forest, self._settings, self._states
        jobs, seeds, leaves = self._jobs, self._seeds, self._leaves
        nodes = forest.nodes.reshape(-1)
        keyed = settings.graph_mode or settings.reuse_subtree
        while n := self._kernels.advance(forest, settings, seats, jobs, seeds):
            slots = jobs[phases.SLOT, :n]
            step = (
                jobs[phases.SEAT, :n],
                jobs[phases.DEPTH, :n],
                states.take(slots, axis=0),
                self._edges.actions(nodes, slots, jobs[phases.ACTION, :n]),
                seeds[:n],
            )
            reached = yield from self.model.step(*step, keyed)
            if self._check:
                yield from self._check.inspect(step, reached)
            results = self._edges.masks(reached.masks), *reached[5:]
            n_leaves = phases.link(forest, settings, jobs, seeds, leaves, results)
            states[slots] = reached.states
            if n_leaves:
                if n_leaves < n:
                    reached = reached.take(leaves[phases.JOB, :n_leaves])
                yield from self._rate(reached, leaves[phases.NODE, :n_leaves], seeds[:n_leaves])

    def _rate(self, leaves: Positions, nodes: Ints, seeds: Seeds) -> Coroutine[None]:
        rater = self._planner.rater
        values, qualities, logits = yield from rater.rate(
            leaves, self.model, self._settings.discount, seeds
        )
        if values is None and qualities is None:
            raise PonderError(f"{type(rater).__name__} gave no values or qualities.")
        n_actions = self._edges.n
        phases.store_ratings(
            self._forest,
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
        if type(self._planner.rater).__module__.startswith("ponder."):
            return rated  # Built-in raters have checked their sources already.
        name = type(self._planner.rater).__name__
        return read_output(rated, TensorSignature((size,), logits=logits), leaves.seats, name)

    def _decide(self, roots: Positions) -> Decisions:
        n = len(roots.seats)
        actions, values = np.empty(n, np.int64), np.empty(n)
        qualities, histograms = np.full((n, self._edges.n), np.inf), np.zeros((n, self._edges.n))
        self._kernels.decide(
            self._forest, self._settings, roots.seats, actions, values, qualities, histograms
        )
        if self.model.actions.is_continuous:
            slots = roots.seats * self._max_nodes + self._forest.heads["root"][roots.seats]
            rows = self._edges.actions(self._forest.nodes.reshape(-1), slots, actions)
            return Decisions(rows, {"value": values})
        # Qualities are training targets, so illegal actions need a finite one too.
        qualities = np.where(roots.masks, qualities, qualities.min(axis=1, keepdims=True))
        info = {"value": values, "qualities": qualities, "action_histogram": histograms}
        return Decisions(actions, info)


def _tree_size(planner: TreePlanner, per_move: int) -> int:
    if not planner.settings.reuse_subtree:
        needed = default = per_move
    else:
        needed = per_move + 1
        least = MIN_GRAPH_NODES if planner.settings.graph_mode else 0
        default = max(MOVES_KEPT * per_move, least)
    if planner.max_nodes is not None and planner.max_nodes < needed:
        raise PonderError(
            f"max_nodes is {planner.max_nodes}, but one move's search may need {needed}."
        )
    return planner.max_nodes or default
