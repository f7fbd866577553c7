import contextlib
import resource
from pathlib import Path

import gin
import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image

import ponder
from ponder import viz
from ponder.errors import PonderError
from tests.helpers import World, guess_coin


def test_seeds_share_a_mean_and_a_band_and_other_configs_do_not():
    def train(name, seed, *bindings):
        return ponder.train("cartpole_dummy", name, seed=seed, bindings=bindings, quiet=True)

    seeds = [train(f"_$a^$-{seed}", seed) for seed in range(3)]
    other = train("other", 0, "Runner.n_envs = 2")
    figure = viz.plot([*seeds, other], "out/curves.png", x="epoch")
    (panel,), (legend,) = figure.axes, figure.legends
    returns = np.array([[row["return_mean"] for row in run.metrics] for run in seeds])
    np.testing.assert_allclose(panel.lines[0].get_ydata(), returns.mean(axis=0))
    (band,) = panel.collections
    assert set(band.get_paths()[0].vertices[:, 1]) == {*returns.min(0), *returns.max(0)}
    assert [text.get_text() for text in legend.get_texts()] == [
        "_$a^$ (mean and range of 3 runs): Runner.n_envs = 4",
        "other: Runner.n_envs = 2",
    ]
    assert Image.open("out/curves.png").format == "PNG"
    with pytest.raises(PonderError, match="Did you mean 'return_mean'"):
        viz.plot(other, metrics="return_maen")


@pytest.mark.parametrize("config", ["cartpole_dummy", "frozenlake_mcts"])
def test_a_video_has_a_frame_for_each_state_of_the_first_evaluated_episode(config):
    options = {"seed": 3, "bindings": ["Runner.network_class = @DummyNetwork"]}
    n_steps = len(viz.video(config, "a.mp4", **options).transition_batch.reward)
    assert n_steps == ponder.evaluate(config, 1, **options).length_mean
    assert imageio_ffmpeg.count_frames_and_secs("a.mp4")[0] == n_steps + 1
    viz.video(config, "a.gif", **options)
    with Image.open("a.gif") as gif:  # Equal frames in a row are merged.
        assert 1 < gif.n_frames <= n_steps + 1


@gin.configurable
def blind_env():
    return World(guess_coin)


def test_an_env_that_draws_nothing_cannot_be_filmed_but_can_be_traced():
    bindings = ["Runner.env_class = @blind_env"]
    with pytest.raises(ponder.errors.EpisodeError, match="draws no pictures"):
        viz.video("cartpole_dummy", "a.gif", bindings=bindings)
    assert len(viz.trace("cartpole_dummy", "a.html", bindings=bindings).transition_batch.done) == 20


@contextlib.contextmanager
def room_for(n_bytes):
    """Make longer writes fail, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("name", ["a.png", "a.html", "a.gif", "a.mp4"])
def test_a_write_that_fails_leaves_the_earlier_file(name):
    bindings = ["Runner.n_epochs = 1", "Runner.episode_time_limit = 2"]
    run = ponder.train("cartpole_dummy", "run", seed=0, bindings=bindings, quiet=True)
    write = {"a.png": viz.plot, "a.html": viz.trace}.get(name, viz.video)
    write(run, path := Path("out", name))
    earlier = path.read_bytes()
    with pytest.raises((OSError, PonderError), match=r"too large|FFmpeg|FFMPEG"), room_for(1000):
        write(run, path)
    assert path.read_bytes() == earlier and list(Path("out").iterdir()) == [path]
