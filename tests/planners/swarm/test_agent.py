"""The swarm as a planner."""

from functools import partial

import numpy as np
import pytest

from ponder import envs, testing
from ponder.agents import SwarmAgent
from ponder.envs import CartPole, MountainCar, Pendulum
from ponder.errors import PonderError
from ponder.models import ClonedModel
from ponder.testing import TabularEnv
from tests.helpers import World, first_move, guess_coin, play, solve


@pytest.mark.parametrize(("is_death", "best", "value"), [(False, 0, 0.81), (True, 1, 0.3)])
def test_an_ending_is_a_goal_or_a_death(is_death, best, value):
    table = {
        0: {0: (1, 0, False), 1: (3, 0.3, False)},
        1: {0: (2, 0, False)},
        2: {0: (9, 1, True)},
        3: {0: (3, 0, False)},
    }
    agent = SwarmAgent(200, 20, reward_scale=0.7, terminal_is_death=is_death, discount=0.9, seed=0)
    action, info = first_move(agent, TabularEnv(0, 2, table))
    assert action == best == info["action_histogram"].argmax()
    assert info["value"] == info["qualities"][best] == pytest.approx(value)


def test_it_avoids_a_dead_end_and_keeps_to_masks():
    table = {0: {0: (1, 5, False), 2: (2, 0, False)}, 1: {}, 2: {1: (2, 0, False)}}
    agent = SwarmAgent(20, 3, action_repeat=2, seed=0)
    assert solve(agent, TabularEnv(0, 3, table), time_limit=3).return_ == 0


def test_it_does_not_foresee_a_coin():
    episodes = play(partial(World, guess_coin), partial(SwarmAgent, 6, 2), n_envs=20)
    assert np.mean([episode.return_ for episode in episodes]) == pytest.approx(10, abs=1.5)


def test_ties_are_broken_at_random():
    env = TabularEnv(0, 2, {0: {0: (1, 0, True), 1: (1, 0, True)}})
    assert 8 <= sum(first_move(SwarmAgent(2, 1, seed=s), env)[0] for s in range(40)) <= 32


@pytest.mark.parametrize("env_class", [CartPole, Pendulum])
def test_lockstep_and_the_kind_of_model_change_nothing(env_class):
    class Alone(SwarmAgent):
        lockstep = False

    agents = SwarmAgent, Alone, partial(SwarmAgent, model_class=ClonedModel)
    runs = [play(env_class, partial(a, 6, 5, action_repeat=3), time_limit=20) for a in agents]
    actions = [[episode.transition_batch.action.tolist() for episode in run] for run in runs]
    assert actions[0] == actions[1] == actions[2]
    assert actions[0][0] != actions[0][1]


def test_it_reaches_the_flag_and_leaves_the_env_alone():
    agent_class = partial(SwarmAgent, 200, 20, action_repeat=10, terminal_is_death=False)
    assert all(episode.solved for episode in play(MountainCar, agent_class, n_envs=2))

    env, agent = envs.make("MountainCar-v0"), SwarmAgent(5, 3)
    observation, _ = env.reset(seed=0)
    before = env.clone_state()
    testing.run_without_suspensions(agent.reset(env, observation))
    testing.run_without_suspensions(agent.act(observation))
    np.testing.assert_equal(env.clone_state(), before)


@pytest.mark.parametrize("name", ["n_walkers", "n_epochs", "action_repeat"])
def test_zero_is_refused(name):
    with pytest.raises(PonderError, match=name):
        SwarmAgent(**{name: 0})
