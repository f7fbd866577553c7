import os

import gymnasium

from ponder.viz.watching import render


def test_dummy_drivers_last_only_while_an_env_draws(monkeypatch):
    class Drawing(gymnasium.Env):
        def render(self):
            return os.environ.get("SDL_AUDIODRIVER")

    monkeypatch.delenv("SDL_AUDIODRIVER", raising=False)
    assert render(Drawing()) == "dummy" and "SDL_AUDIODRIVER" not in os.environ
