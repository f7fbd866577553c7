"""Snapshots of the simulators that people use through Gymnasium."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ponder.envs.cloning.snapshots.attributes import Attributes
from ponder.envs.cloning.snapshots.base import Clock, Fields, Snapshot
from ponder.envs.cloning.snapshots.physics import DataSnapshot, ModelSnapshot
from ponder.errors import CloneError


def classic_control(env: Any) -> Snapshot:
    """CartPole, Acrobot, both mountain cars and Pendulum."""
    extras = ("steps_beyond_terminated",) if hasattr(env, "steps_beyond_terminated") else ()
    if type(env).__module__.endswith("pendulum"):
        extras = ("last_u",)
    return Fields(env, "classic control", ("state",), extras)


def toy_text(env: Any) -> Snapshot:
    """FrozenLake, CliffWalking, Taxi and Blackjack."""
    if hasattr(env, "natural"):
        return Blackjack(env)
    fickle = ("fickle_step",) if getattr(env, "fickle_passenger", False) else ()
    return Fields(env, "toy text", ("s", *fickle), ("lastaction",))


class Blackjack(Fields):
    """The player cannot see the dealer's second card."""

    def __init__(self, env: Any) -> None:
        extras = ("dealer_top_card_suit", "dealer_top_card_value_str")
        super().__init__(env, "toy text", ("player", "dealer"), extras)
        self.resample_hidden = self._redraw_hole_card

    def key(self, state: Any) -> Any:
        player, dealer = state[:2]
        return sum(player), 1 in player, len(player) == 2, dealer[0]

    def _redraw_hole_card(self, rng: np.random.Generator) -> None:
        # The deck is infinite, and the three face cards count 10.
        self.env.dealer = [self.env.dealer[0], min(int(rng.integers(1, 14)), 10)]


class MuJoCo(Snapshot):
    """An env's `data` and, unless it is one of Gymnasium's own, its model's parameters."""

    route = "MuJoCo"
    needs_proof = restores_picture = False
    native = ("model", "data", "mujoco_renderer", "viewer", "_viewers")

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._is_known = type(env).__module__.startswith(("gymnasium.", "gym."))
        self._attach()

    def save(self) -> Any:
        if self._data.env is not self.env.data:  # A reset has built another simulation.
            self._attach()
        state = self._data.save()
        return state if self._model is None else (state, self._model.save())

    def load(self, state: Any) -> None:
        if self._data.env is not self.env.data:
            self._attach()
        if self._model is not None and isinstance(state[0], tuple):
            state, parameters = state
            self._model.load(parameters)
        self._data.load(state)

    def key(self, state: Any) -> Any:
        key = self._data.key(state)
        return key if self._model is None else (key, state[1])

    def _attach(self) -> None:
        self._data = DataSnapshot(self.env.data, is_known=self._is_known)
        self._model = None if self._is_known else ModelSnapshot(self.env.model)


class Atari(Snapshot):
    """The emulator's state. The screen is not part of it, and is redrawn by a step."""

    route = "Atari"
    needs_proof = restores_picture = False
    native = ("ale", "_action_set")

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        if probability := env.ale.getFloat("repeat_action_probability"):
            raise CloneError(
                "Atari's native sticky actions cannot be restored exactly. Use "
                "ponder.envs.make, or make the env with repeat_action_probability=0 "
                "and wrap it in gymnasium.wrappers.StickyAction"
                f"(env, {probability:.3g})."
            )
        if env.render_mode == "human":
            raise CloneError(
                "Atari's own window would show imagined steps. Use ponder.envs.make, or "
                "render_mode='rgb_array' under gymnasium.wrappers.HumanRendering."
            )

    def save(self) -> Any:
        return self.env.ale.cloneState()

    def load(self, state: Any) -> None:
        self.env.ale.restoreState(state)

    def key(self, state: Any) -> Any:
        return self.env.ale.getRAM()


def minigrid(env: Any, layers: Sequence[Any], constants: Sequence[str]) -> Snapshot:
    """MiniGrid and BabyAI, whose levels are plain Python."""
    fixed = ("window", "clock", "render_size", *constants)
    snapshot = Attributes(env, layers, fixed, counters=("step_count",))
    snapshot.route = "MiniGrid"
    if type(env).__module__.startswith("minigrid."):
        snapshot.clock = Clock(env, "step_count", "max_steps")
    return snapshot
