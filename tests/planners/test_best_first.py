"""Levin tree search."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ponder.agents import BestFirstAgent
from ponder.envs import Pendulum, Sokoban
from ponder.errors import PonderError
from ponder.models import ClonedModel
from ponder.networks import KerasNetwork
from ponder.testing import TabularEnv
from tests.helpers import FunctionNetwork, begin, drive, play, solve


def guide(logits, values=None):
    values = np.zeros(len(logits)) if values is None else values
    return FunctionNetwork(lambda states: (values[states, None], logits[states]))


@given(seed=st.integers(0, 10**6), weight=st.sampled_from([0, 1]))
def test_states_are_met_in_order_of_cost(seed, weight):
    """In a binary tree, state s has the children 2s and 2s + 1."""
    rng = np.random.default_rng(seed)
    logits, values = rng.normal(size=(64, 2)), rng.normal(size=64)
    table = {s: {a: (2 * s + a, 0, False) for a in (0, 1)} for s in range(1, 32)}
    policy, chances = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True), {1: 1.0}
    expected, frontier = [1], {}
    while len(expected) < 20:
        state = expected[-1]
        for action, (child, _, _) in table.get(state, {}).items():
            chances[child] = chances[state] * policy[state, action]
            frontier[child] = np.log(state.bit_length() / chances[child]) - weight * values[state]
        expected.append(min(frontier, key=frontier.get))
        del frontier[expected[-1]]

    agent, network = BestFirstAgent(20, uniform_share=0, value_weight=weight), guide(logits, values)
    env = TabularEnv(1, 2, table)
    _, info = drive(agent.act(begin(agent, env)), agent, env, network)
    assert np.concatenate(network.batches).tolist() == expected
    assert info["expansions"] == 20


def corridor(length):
    """Action 1 goes on, 0 goes back to the start, and 2 dies."""
    return {
        s: {0: (0, 0, False), 1: (s + 1, s + 1 == length, s + 1 == length), 2: (99, 0, True)}
        for s in range(length)
    }


def test_it_searches_once_and_plays_the_line_to_the_goal():
    agent = BestFirstAgent(discount=0.5, seed=0)
    steps = solve(agent, TabularEnv(0, 3, corridor(5))).transition_batch
    assert steps.action.tolist() == [1] * 5
    assert steps.agent_info["expansions"].tolist() == [7, 0, 0, 0, 0]  # Each state once.
    assert steps.agent_info["value"].tolist() == [1 / 16, 1 / 8, 1 / 4, 1 / 2, 1]
    assert agent.last_tree is None


@pytest.mark.parametrize("max_searches", [None, 2])
def test_it_follows_its_values_and_searches_again(max_searches):
    network = guide(np.tile([0, 9, -9.0], (100, 1)), np.arange(100) / 99)
    agent = BestFirstAgent(4, 1.0, max_searches=max_searches, seed=0)
    episode = solve(agent, TabularEnv(0, 3, corridor(20)), network)
    expansions = episode.transition_batch.agent_info["expansions"]
    assert expansions[:6].tolist() == [4, 0, 0, 4, 0, 0]
    assert (episode.return_ == 1, expansions.sum() == 8) == (not max_searches, bool(max_searches))


def test_a_line_is_dropped_when_the_env_leaves_it():
    agent, env = BestFirstAgent(seed=0), TabularEnv(0, 3, corridor(5))
    drive(agent.act(begin(agent, env)), agent, env)
    env.restore_state(3)
    assert drive(agent.act(3), agent, env)[1]["expansions"] > 0
    assert [edge.action for edge in agent.last_tree.principal_line()] == [1, 1]


def test_a_goal_beyond_the_time_limit_is_not_sought_and_a_stuck_search_ends():
    episode = solve(BestFirstAgent(10**4, seed=0), TabularEnv(0, 3, corridor(50)), time_limit=3)
    assert episode.transition_batch.agent_info["expansions"][0] == 5
    episode = solve(BestFirstAgent(seed=0), TabularEnv(0, 2, {0: {1: (0, 0, False)}}), time_limit=2)
    assert episode.transition_batch.action.tolist() == [1, 1]


def test_every_route_solves_sokoban_alike():
    env_class = partial(Sokoban, size=(7, 7), n_boxes=2, view_radius=4)
    routes = BestFirstAgent, partial(BestFirstAgent, model_class=ClonedModel)
    network_class = partial(KerasNetwork, seed=0)
    runs = [play(env_class, partial(route, 10**4), 3, network_class) for route in routes]
    assert all(episode.solved for episode in runs[0])
    compiled, cloned = ([e.transition_batch.action.tolist() for e in run] for run in runs)
    assert compiled == cloned


def test_continuous_actions_are_refused():
    with pytest.raises(PonderError, match="needs discrete actions"):
        begin(BestFirstAgent(), Pendulum())
