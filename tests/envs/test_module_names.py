import importlib
import pickle

import gin
import pytest

from ponder import envs
from ponder.config import Config
from ponder.config.writing import describe

CLASSES = [
    "cartpole.CartPole",
    "connect.ConnectFour",
    "connect.TicTacToe",
    "gym_adapter.GymAdapter",
    "mountain_car.MountainCar",
    "open_spiel.OpenSpielEnv",
    "pendulum.Pendulum",
    "sokoban.env.Sokoban",
]
OTHERS = [
    "cloning.cloneable",
    "openai_gym.ParallelWrapperDummy",
    "snapshots.registry.register_snapshot",
    "sokoban.read_sokoban_levels",
]


@pytest.mark.parametrize("path", CLASSES + OTHERS)
def test_a_released_path_leads_to_the_same_object(path):
    module, _, name = f"ponder.envs.{path}".rpartition(".")
    assert getattr(importlib.import_module(module), name) is getattr(envs, name)
    assert pickle.loads(f"c{module}\n{name}\n.".encode()) is getattr(envs, name)


@pytest.mark.parametrize("path", CLASSES)
def test_a_class_is_described_as_stored_runs_describe_it(path):
    assert describe(getattr(envs, path.rpartition(".")[2])) == f"<class 'ponder.envs.{path}'>"


def test_a_config_may_import_an_envs_module_and_use_its_full_selector():
    text = "import ponder.envs.cartpole\nponder.envs.cartpole.CartPole.max_episode_steps = 7"
    with Config.load([], [text]).applied():
        assert "import ponder.envs.cartpole" in gin.config_str()
        assert envs.cartpole.CartPole().max_episode_steps == 7
