"""Getting pictures from envs that were not set up for it."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from ponder.envs.layers import layers_of


@contextlib.contextmanager
def quiet_pygame() -> Iterator[None]:
    """Give dummy drivers to an env that starts pygame, which complains of missing devices."""
    drivers = {"SDL_AUDIODRIVER"}
    if sys.platform == "linux" and not os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:
        drivers.add("SDL_VIDEODRIVER")
    unset = [name for name in drivers if name not in os.environ]
    os.environ.update(dict.fromkeys(unset, "dummy"))
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)


def default_render_mode(env: Any, mode: str) -> None:
    """Give a render mode to an env that was made with none."""
    simulator = layers_of(env)[-1]
    if getattr(simulator, "render_mode", None) is None:
        simulator.render_mode = mode
