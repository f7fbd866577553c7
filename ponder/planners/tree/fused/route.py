"""Deciding whether a search can be fused, and handing its moves to the CPU or the GPU."""

import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from ponder.data import nested
from ponder.errors import PonderError, blame
from ponder.models.base import Model, Positions, env_fault
from ponder.models.compiled import CompiledModel
from ponder.networks.dense import DenseModel
from ponder.planners.base import DenseSource, Hardware
from ponder.planners.tree.fused import task as tasks
from ponder.planners.tree.fused.cpu import CpuEngine
from ponder.planners.tree.fused.cuda import CudaEngine
from ponder.planners.tree.fused.move import move_function
from ponder.planners.tree.fused.rating import RATERS, leaf_rater
from ponder.planners.tree.store import Choices, TreeStore

if TYPE_CHECKING:
    from ponder.planners.tree.planner import TreePlanner


def obstacle_to_fusing(planner: "TreePlanner", model: Model) -> str | None:
    """Say what keeps a search out of the kernel, whatever its network."""
    if type(model) is not CompiledModel:
        return (
            f"it plans in a {type(model).__name__}. It needs an unwrapped CompiledEnv, and no "
            "on_model_step callback"
        )
    if type(planner.rater) not in RATERS:
        return "its leaves are rated in Python. It needs a built-in new_leaf_rater_class"
    if planner.leaf_batch_size > 1:
        return "leaf_batch_size must be 1"
    return None


class FusedRoute:
    """Searches a compiled env, with rollouts or a dense network, without coming back to Python."""

    def __init__(
        self,
        planner: "TreePlanner",
        model: Any,
        store: TreeStore,
        hardware: Hardware,
        dense_model: DenseSource,
    ) -> None:
        self._model, self._store, self._hardware = model, store, hardware
        continuous, n_actions = model.actions.is_continuous, store.edges.n
        rate, self._counts = leaf_rater(planner.rater, model.steps, n_actions, continuous)
        self._search_move = move_function(planner.algorithm, model.steps, rate, continuous)
        heads = nested.leaves(planner.rater.network_output(n_actions))
        self._shapes = model.observation_space.shape, tuple(head.shape for head in heads)
        self._dense_model = dense_model if heads else None
        self._network: DenseModel | None = None
        self._engine: CpuEngine | CudaEngine | None = None
        self._scratch_size = 0

    def can_run(self, watched: bool) -> bool:
        """Fetch the network, and tell whether `run` can search this move. On a GPU it must."""
        obstacle = "a callback watches its passes" if watched else None
        if self._dense_model and not watched:
            network = self._network = self._dense_model()
            # For a mismatch, the loop in Python says what is wrong.
            if network is None or (network.raw_shape, network.output_shapes) != self._shapes:
                obstacle = "it needs a dense KerasNetwork with the agent's signature"
        if obstacle and self._hardware.device != "cpu":
            raise PonderError(f"This search cannot run on the GPU: {obstacle}.")
        return obstacle is None

    def run(self, roots: Positions) -> tuple[Choices, int, bool]:
        """Search from each root. Also returns the passes' total depth, and if any step drew."""
        store, model, network, seats = self._store, self._model, self._network, roots.seats
        task = tasks.Task(
            store.settings,
            tasks.World(
                model.params, store.edges.box, network.arrays if network else (), self._counts
            ),
            tasks.Trees(store.forest, store.states),
            tasks.Roots(seats, roots.states, roots.keys, roots.players, model.horizons[seats]),
            store.blank_choices(len(seats)),
            np.zeros(len(seats), tasks.REPORT),
        )
        engine = self._engine_for(network.scratch_size if network else 1)
        engine.run(task)
        totals = task.reports.view(np.int64).reshape(len(seats), -1).sum(axis=0)
        any_fault, n_rows, n_draws, total_depth = totals.tolist()
        if network:
            network.count_use(n_rows, engine.overlap, roots.observations[:1])
        if any_fault:
            row = np.flatnonzero(task.reports["fault"])[0]
            raise self._error(task.reports["fault"][row], seats[row])
        return task.choices, total_depth, n_draws > 0

    def fetch_trees(self, seats: list[int]) -> None:
        """Bring these seats' trees into the store."""
        if self._engine:
            self._engine.fetch_trees(seats)

    def _engine_for(self, scratch_size: int) -> CpuEngine | CudaEngine:
        if self._engine is None or scratch_size > self._scratch_size:
            store, space, n = self._store, self._model.observation_space, self._store.edges.n
            state = store.states.shape[2], store.states.dtype
            layout = (
                *(state, state, (math.prod(space.shape), space.dtype), (n, np.dtype(bool))),
                (store.edges.box.shape[1], self._model.actions.blank().dtype),
                *((n, np.dtype(np.uint64)), (3, np.dtype(np.uint64))),
                *((1 + n, np.dtype(np.float64)), (scratch_size, np.dtype(np.float32))),
            )
            parts = self._search_move, layout, functools.partial(_new_spares, store)
            on_cpu, self._scratch_size = self._hardware.device == "cpu", scratch_size
            self._engine = (
                CpuEngine(*parts, self._hardware.n_threads) if on_cpu else CudaEngine(*parts)
            )
        return self._engine

    def _error(self, fault: int, seat: int) -> BaseException:
        if fault == tasks.BAD_ENV:
            return env_fault("NaN or an infinite reward", seat)
        if fault == tasks.STRAY_LABEL:
            return env_fault(f"an observation outside {self._model.observation_space}", seat)
        return blame(PonderError("The network returned NaN or an infinite value."), seat)


def _new_spares(store: TreeStore, n: int) -> tasks.Spares:
    forest = store.new_spare(n)
    states = np.empty((*forest.nodes.shape, store.states.shape[2]), store.states.dtype)
    return tasks.Spares(forest, states, np.empty(forest.nodes.shape, np.int64))
