import copy
import gc

import gym
import numpy as np
import pytest

from ponder import agents, envs
from tests.helpers import solve

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    "id", ["CartPole-v1", "Acrobot-v1", "FrozenLake-v1", "Taxi-v3", "Blackjack-v1"]
)
def test_planning_on_gyms_envs_leaves_their_episodes_true(id):
    env, twin = envs.make(f"gym:{id}"), gym.make(id)
    env.reset(seed=0), twin.reset(seed=0)
    steps = solve(agents.StochasticMCTSAgent(3, seed=0), env, time_limit=10).transition_batch
    twin.reset()
    replayed = [twin.step(action) for action in steps.action]
    assert [step[1] for step in replayed] == steps.reward.tolist()
    np.testing.assert_equal(env.restore_state(env.clone_state()), replayed[-1][0])


def test_numpy_has_its_old_names_only_while_an_adapter_is_open():
    gc.collect()
    env = envs.GymAdapter(gym.make("Acrobot-v1"))
    twin = copy.deepcopy(env)
    env.close()
    twin.reset(seed=0), twin.step(0)
    twin.close()
    assert not vars(np).keys() & {"bool8", "float_"}
    env.reset(seed=0), env.step(0)


class FourValues(gym.Env):
    action_space = gym.spaces.Discrete(2)
    observation_space = gym.spaces.Dict({"t": gym.spaces.Discrete(9)})

    def seed(self, seed):
        self.np_random = np.random.RandomState(seed)

    def reset(self):
        self.t = 0
        return {"t": 0}

    def step(self, action):
        self.t += 1
        info = {"TimeLimit.truncated": self.t == 5}
        return {"t": self.t}, action + self.np_random.random() / 9, self.t == 5 or not action, info


def test_four_values_and_the_old_seeding():
    env, returns = envs.cloneable(FourValues()), []
    for seed in (0, 0, 1):
        env.reset(seed=seed)
        episode = solve(agents.ShootingAgent(10, seed=0), env)
        assert episode.truncated and episode.return_ > 5
        returns.append(episode.return_)
    assert returns[0] == returns[1] != returns[2]
    assert env.reset() == ({"t": 0}, {})
    assert env.step(0)[2:4] == (True, False)
