"""Deciding whether a search can be fused, and handing its moves to the CPU or the GPU."""

import functools
import math
import time
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ponder.data import nested
from ponder.errors import PonderError, blame
from ponder.models.base import Ints, Model, Positions, env_fault
from ponder.models.compiled import CompiledModel
from ponder.networks.inference.dense import DenseModel
from ponder.planners.base import DenseSource, Hardware
from ponder.planners.tree.forest import HEAD, WALK
from ponder.planners.tree.fused import task as tasks
from ponder.planners.tree.fused.cpu import CpuEngine
from ponder.planners.tree.fused.cuda import CudaEngine
from ponder.planners.tree.fused.move import moves_kernel
from ponder.planners.tree.fused.rating import RATERS, leaf_rater
from ponder.planners.tree.store import Choices, TreeStore

if TYPE_CHECKING:
    from ponder.planners.tree.planner import TreePlanner

# A kernel that plays on comes back about this often, to let Ctrl-C through and bound its log.
SECONDS_A_CALL, BYTES_A_CALL = 0.2, 1 << 26
FIRST_PASSES = 10_000  # Before a call has been timed.


class Searched(NamedTuple):
    """The m moves that were searched from n roots, each root's in a row."""

    n_moves: Ints | None  # [n] None if there is one each.
    states: np.ndarray  # [m, state_size]
    choices: Choices  # [m, ...]
    total_depth: int
    # The seats, states and actions of some imagined steps that drew random numbers, if any did.
    draws: tuple[Any, ...] | None = None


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
        self._kernel = moves_kernel(planner.algorithm, model.steps, rate, continuous)
        heads = nested.leaves(planner.rater.network_output(n_actions))
        self._shapes = model.observation_space.shape, tuple(head.shape for head in heads)
        self._dense_model = dense_model if heads else None
        self._network: DenseModel | None = None
        self._engine: CpuEngine | CudaEngine | None = None
        self._scratch_size = 0
        self._max_moves = FIRST_PASSES // (len(model.envs) * planner.n_passes)

    def __getstate__(self) -> dict[str, Any]:
        """A CPU's engine holds only scratch arrays and machine code, so a copy makes its own."""
        return vars(self) | ({"_engine": None} if self._hardware.device == "cpu" else {})

    def can_run(self, watched: bool) -> bool:
        """Fetch the network, and tell whether `run` can search this move. On a GPU it must."""
        obstacle = "a callback watches its passes" if watched else None
        if self._dense_model and not watched:
            network = self._network = self._dense_model()
            # For a mismatch, the loop in Python says what is wrong.
            if network is None or (network.raw_shape, network.output_shapes) != self._shapes:
                obstacle = "it needs a small dense KerasNetwork with the agent's signature"
        if obstacle and self._hardware.device != "cpu":
            raise PonderError(f"This search cannot run on the GPU: {obstacle}.")
        return obstacle is None

    def run(self, roots: Positions, plays_on: bool) -> Searched:
        """Search from each root, and if it `plays_on`, from where its choices lead for a while."""
        store, model, network, seats = self._store, self._model, self._network, roots.seats
        n, max_moves = len(seats), self._moves_allowed(roots) if plays_on else 1
        arrays = network.arrays if network else ()
        task = tasks.Task(
            store.packed_settings,
            tasks.World(model.params, store.edges.box, arrays, self._counts),
            tasks.Trees(store.forest, store.states),
            seats,
            roots.states,
            model.horizons[seats],
            max_moves,
            np.empty((n * max_moves, roots.states.shape[1]), roots.states.dtype),
            np.empty_like(roots.states),
            store.blank_choices(n * max_moves),
            np.empty(n, tasks.REPORT),
        )
        engine, start = self._engine_for(network.scratch_size if network else 1), time.monotonic()
        engine.run(task)
        reports, totals = task.reports, _column_totals(task.reports)
        if network:
            network.count_use(totals["n_rows"], engine.overlap, roots.observations)
        if totals["fault"]:  # The earliest, as if the moves had been searched one at a time.
            row = np.where(reports["fault"], reports["n_moves"], max_moves).argmin()
            raise self._error(reports["fault"][row], seats[row])
        ending = totals["total_depth"], self._draws_in(task) if totals["drew"] else None
        if not plays_on:
            return Searched(None, roots.states, task.choices, *ending)
        n_moves, seconds = reports["n_moves"], max(time.monotonic() - start, 1e-6)
        self._max_moves = min(4 * int(n_moves.max()), int(max_moves * SECONDS_A_CALL / seconds))
        made = (np.arange(max_moves) < n_moves[:, None]).ravel()
        choices = Choices._make(column[made] for column in task.choices)
        return Searched(n_moves, task.states[made], choices, *ending)

    def fetch_trees(self, seats: list[int]) -> None:
        """Bring these seats' trees into the store."""
        if self._engine:
            self._engine.fetch_trees(seats)

    def _draws_in(self, task: tasks.Task) -> tuple[Any, ...]:
        (rows,), reports = np.nonzero(task.reports["drew"]), task.reports
        actions = self._store.edges.actions(
            reports["drawn_salt"][rows], reports["drawn_number"][rows]
        )
        return task.seats[rows], task.drawn_states[rows], actions

    def _moves_allowed(self, roots: Positions) -> int:
        """Bound how far a call plays. No result depends on it."""
        bytes_a_move = roots.states.nbytes + 16 * len(roots.seats) * (2 + self._store.edges.n)
        return max(1, min(self._max_moves, BYTES_A_CALL // bytes_a_move))

    def _engine_for(self, scratch_size: int) -> CpuEngine | CudaEngine:
        if self._engine is None or scratch_size > self._scratch_size:
            store, space, n = self._store, self._model.observation_space, self._store.edges.n
            state = store.states.shape[2], store.states.dtype
            arrays = {
                "head": (1, HEAD),
                "walk": (1, WALK),
                "report": (1, tasks.REPORT),
                "weights": (n, np.float64),
                "state": state,
                "ahead": state,
                "observation": (math.prod(space.shape), space.dtype),
                "mask": (n, np.bool_),
                "point": (store.edges.box.shape[1], self._model.actions.blank().dtype),
                "seeds": (n, np.uint64),
                "streams": (4, np.uint64),
                "ratings": (1 + n, np.float64),
                "activations": (scratch_size, np.float32),
            }
            layout = tasks.Work(**arrays)  # type: ignore[arg-type]
            parts = self._kernel, layout, functools.partial(_new_spares, store)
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


def _column_totals(reports: np.ndarray) -> dict[str, int]:
    """Sum every field in one call, which a single small search notices."""
    totals = np.add.reduce(reports.view(np.int64).reshape(len(reports), -1)).tolist()
    return dict(zip(reports.dtype.names or (), totals, strict=True))


def _new_spares(store: TreeStore, n: int) -> tasks.Spares:
    forest = store.new_spare(n)
    states = np.empty((*forest.nodes.shape, store.states.shape[2]), store.states.dtype)
    return tasks.Spares(forest, states, np.empty(forest.nodes.shape, np.int64))
