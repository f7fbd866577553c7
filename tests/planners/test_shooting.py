import numpy as np
import pytest

from ponder import planners, testing
from ponder.agents import ShootingAgent
from ponder.envs import CartPole
from ponder.testing import TabularEnv
from tests.helpers import FunctionNetwork, World, first_move, table_network

RISKY = {0: {0: (9, 0.7, True), 1: (1, 0, False)}, 1: {0: (9, 0, True), 1: (9, 1, True)}}


def test_by_default_nothing_is_yielded():
    episode = testing.run_without_suspensions(ShootingAgent(seed=0).solve(CartPole(40)))
    assert episode.return_ == 40


@pytest.mark.parametrize(("aggregate_fn", "best"), [(planners.mean, 0), (max, 1)])
def test_aggregation(aggregate_fn, best):
    agent = ShootingAgent(200, aggregate_fn=aggregate_fn, seed=0)
    assert first_move(agent, TabularEnv(0, 2, RISKY))[0] == best


def test_only_a_tried_action_is_played():
    env = World(lambda state, action, rng: (1, -1, True), n_actions=5)
    for seed in range(10):
        action, info = first_move(ShootingAgent(1, seed=seed), env)
        assert info["action_histogram"][action] == 1


def test_horizon_discount_and_bootstrap():
    env = World(lambda state, action, rng: (state + 1, 1, False))
    agent = ShootingAgent(4, 3, discount=0.5, bootstrap=True)
    assert first_move(agent, env, table_network({3: 16.0}))[1]["value"] == 1.75 + 2


@pytest.mark.parametrize("from_network", [True, False])
def test_rollouts_follow_the_policy(from_network):
    def go_right(observations):
        return np.tile([-np.inf, 0.0], (len(observations), 1))

    agent = ShootingAgent(20, rollout_policy="network" if from_network else go_right)
    _, info = first_move(agent, TabularEnv(0, 2, RISKY), FunctionNetwork(go_right))
    assert info["qualities"].tolist() == [0.7, 1.0]


def test_the_bandit_spends_its_rollouts_on_the_best_action():
    env = World(lambda state, action, rng: (1, float(action == 2), True), n_actions=4)
    _, uniform = first_move(ShootingAgent(400), env)
    _, bandit = first_move(ShootingAgent(400, allocation="puct"), env)
    assert uniform["action_histogram"].tolist() == [0.25] * 4
    assert bandit["action_histogram"][2] > 0.9 and bandit["action_histogram"].min() > 0
