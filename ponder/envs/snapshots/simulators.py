"""Snapshots of the simulators that people use through Gymnasium."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ponder.envs.snapshots.attributes import Attributes
from ponder.envs.snapshots.base import Clock, Fields, Snapshot
from ponder.errors import CloneError


def classic_control(env: Any) -> Snapshot:
    """CartPole, Acrobot, both mountain cars and Pendulum."""
    extras = _present(env, "steps_beyond_terminated")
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
    """The integrator's state, and the derived arrays that envs read before a step.

    Those arrays lag the state by one substep, so `mj_forward` cannot rebuild them.
    """

    route = "MuJoCo"
    needs_proof = restores_picture = False
    native = ("model", "data", "mujoco_renderer", "viewer", "_viewers")

    def __init__(self, env: Any) -> None:
        import mujoco

        super().__init__(env)
        self._mujoco = mujoco
        self._kind = mujoco.mjtState.mjSTATE_INTEGRATION
        self._size = mujoco.mj_stateSize(env.model, self._kind)
        self._derived: tuple[str, ...] = ("xpos", "xipos")
        if not type(env).__module__.startswith(("gymnasium.", "gym.")):
            self._derived += ("xquat", "xmat", "site_xpos", "site_xmat", "geom_xpos")
            self._derived += ("subtree_com", "cvel", "cfrc_ext", "sensordata")

    def save(self) -> Any:
        data, state = self.env.data, np.empty(self._size)
        self._mujoco.mj_getState(self.env.model, data, state, self._kind)
        return state, *(getattr(data, name).copy() for name in self._derived)

    def load(self, state: Any) -> None:
        data = self.env.data
        self._mujoco.mj_setState(self.env.model, data, state[0], self._kind)
        for name, values in zip(self._derived, state[1:], strict=True):
            getattr(data, name)[...] = values

    def key(self, state: Any) -> Any:
        data = self.env.data
        return data.qpos, data.qvel, data.act, data.mocap_pos, data.mocap_quat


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


def _present(env: Any, *names: str) -> tuple[str, ...]:
    return tuple(name for name in names if hasattr(env, name))
