"""Getting pictures from envs that were not set up for it."""

import os
import sys
from typing import Any

from ponder.envs.stack import layers_of


def quiet_pygame() -> None:
    """Some envs start all of pygame, which complains of missing sound and screens."""
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if sys.platform == "linux" and not os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")


def default_render_mode(env: Any, mode: str) -> None:
    """Give a render mode to an env that was made with none."""
    simulator = layers_of(env)[-1]
    if getattr(simulator, "render_mode", None) is None:
        simulator.render_mode = mode
