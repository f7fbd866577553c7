"""Envs and wrappers that are reasonable, but easy to get silently wrong."""

import copy
import itertools
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.envs.toy_text import BlackjackEnv

from ponder import agents, envs
from ponder.envs.cloning.report import describe
from ponder.errors import EpisodeError, PonderError
from ponder.testing import TabularEnv
from tests.helpers import World, begin, drive, first_move, guess_coin, play, solve, table_network

GOAL = object()


class Game:
    def __init__(self, rng):
        self.rng, self.t, self.prize = rng, 0, GOAL


class Nested(gymnasium.Env):
    """The dice are one object down."""

    action_space = observation_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.env = Game(self.np_random)
        return 0, {}

    def step(self, action):
        self.env.t += 1
        return 0, float(action == self.env.rng.integers(2)), self.env.t == 20, False, {}


class NestedOwn(Nested):
    def clone_state(self):
        return copy.deepcopy(self.env)

    def restore_state(self, state):
        self.env = copy.deepcopy(state)
        return 0


class Delegating:
    action_space, observation_space = spaces.Discrete(2), spaces.Discrete(100)

    def __init__(self):
        self.inner = envs.cloneable(World(guess_coin))

    def reset(self, seed=None, options=None):
        return self.inner.reset(seed=seed)

    def step(self, action):
        return self.inner.step(action)

    def clone_state(self):
        return self.inner.clone_state()

    def restore_state(self, state):
        return self.inner.restore_state(state)

    def close(self):
        self.inner.close()


@pytest.mark.parametrize(
    "make",
    [lambda: envs.cloneable(Nested()), NestedOwn, Delegating, lambda: envs.cloneable(Delegating())],
)
def test_a_nested_generator_is_neither_foreseen_nor_advanced(make):
    episodes = play(make, partial(agents.ShootingAgent, 8, 1), n_envs=10)
    assert np.mean([e.return_ for e in episodes]) / 20 == pytest.approx(0.5, abs=0.12)
    env, twin = make(), make()
    env.reset(seed=0), twin.reset(seed=0)
    steps = solve(agents.ShootingAgent(8, 1), env).transition_batch
    twin.reset()
    assert [twin.step(action)[1] for action in steps.action] == steps.reward.tolist()


def test_sentinels_keep_their_identity_and_a_deep_copy_clones_itself():
    env = envs.cloneable(Nested())
    env.reset(seed=0)
    env.unwrapped.me = [env.unwrapped]
    env.restore_state(env.clone_state())
    assert env.unwrapped.env.prize is GOAL
    twin = copy.deepcopy(env)
    twin.restore_state(twin.clone_state())
    assert twin.unwrapped.me[0] is twin.unwrapped


def test_a_blackjack_subclass_still_hides_its_hole_card():
    class Mine(BlackjackEnv):
        pass

    env, agent = envs.cloneable(Mine()), agents.ShootingAgent(600, seed=0)
    observation = begin(agent, env)
    env.unwrapped.player, env.unwrapped.dealer = [10, 10], [10, 1]
    assert drive(agent.act(observation), agent, env)[1]["qualities"][0] > 0.3


def test_a_stepper_resets_each_env_once_an_episode():
    class Levels(World):
        def reset(self, *, seed=None, options=None):
            return next(levels), {}

    levels = itertools.count()
    episodes = play(partial(Levels, guess_coin), agents.RandomAgent, time_limit=1)
    assert [e.transition_batch.observation[0] for e in episodes] == [0, 1, 2]
    shared = World(guess_coin)
    with pytest.raises(PonderError, match="a new env each time"):
        play(lambda: shared, agents.RandomAgent)


def test_a_logger_subclass_that_changes_steps_is_not_bypassed():
    class Negating(wrappers.RecordEpisodeStatistics):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, -reward, *rest

    env = Negating(TabularEnv(0, 2, {0: {0: (1, 0, True), 1: (1, 1, True)}}))
    assert first_move(agents.ShootingAgent(4), env)[0] == 0


def test_under_a_time_limit_the_root_and_init_state_come_from_the_env():
    inner = World(lambda state, action, rng: (state + 1, 0, False))
    env, agent, network = (
        wrappers.TimeLimit(inner, 9),
        agents.DeterministicMCTSAgent(1),
        table_network({}),
    )
    stale = begin(agent, env)
    env.step(0)
    drive(agent.act(stale), agent, env, network)
    assert network.batches[0].tolist() == [1]
    assert solve(agent, env, init_state=inner.clone_state()).transition_batch.observation[0] == 1


def test_a_wrappers_state_key_is_the_whole_key():
    class Parity(gymnasium.Wrapper):
        def state_key(self):
            return self.env.state % 2

    agent = agents.DeterministicMCTSAgent(20)
    first_move(agent, Parity(World(lambda state, action, rng: (state + 1, 0, False))))
    assert agent.last_tree.n_nodes == 2


def test_what_an_agent_returns_is_recorded_as_it_was():
    class Counting(agents.OnlineAgent):
        count = np.zeros(1)

        def act(self, observation):
            self.count += 1
            return 0, {"count": self.count}
            yield

    episode = solve(Counting(), envs.CartPole(), time_limit=3)
    assert episode.transition_batch.agent_info["count"].tolist() == [[1], [2], [3]]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"reset": lambda self: 0}, "must follow Gymnasium"),
        ({"to_play": lambda self: 2}, "must return 0 or 1"),
        ({"action_masks": property(lambda self: np.ones(2))}, "must be a method"),
    ],
)
def test_unsupported_envs_are_told_why(members, message):
    with pytest.raises(EpisodeError, match=message):
        play(partial(type("Odd", (World,), members), guess_coin), agents.ShootingAgent)


@pytest.mark.parametrize(
    ("base", "meet"),
    [
        (Nested, envs.cloneable),
        (Nested, lambda env: envs.cloneable(wrappers.FlattenObservation(env))),
        (NestedOwn, partial(solve, agents.ShootingAgent(2))),
        (NestedOwn, partial(solve, agents.DeterministicMCTSAgent(2))),
        (NestedOwn, lambda env: solve(agents.ShootingAgent(2), wrappers.TimeLimit(env, 9))),
        (NestedOwn, lambda env: solve(agents.RandomAgent(), envs.cloneable(env))),
        (NestedOwn, lambda env: list(describe(env))),
    ],
)
@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"step": lambda self, action: (0, 0.0, False, {})}, "step gives four values"),
        ({"reset": lambda self, seed=None, options=None: 0}, "reset does not give"),
    ],
)
def test_the_old_api_is_named_wherever_it_is_met(base, meet, members, message):
    env = type("Old", (base,), members)()
    env.env = Game(env.np_random)
    with pytest.raises(PonderError, match=message):
        meet(env)


@pytest.mark.parametrize("agent_class", [agents.RandomAgent, agents.PolicyAgent])
def test_acting_before_reset_is_explained(agent_class):
    with pytest.raises(PonderError, match="reset"):
        next(agent_class().act(np.zeros(4)))


@pytest.mark.parametrize(
    "agent_class",
    [
        partial(agents.CEMAgent, 8, 3),
        partial(agents.MPPIAgent, 8, 3),
        partial(agents.SwarmAgent, 8, 3),
        partial(agents.StochasticMCTSAgent, 8),
    ],
)
def test_an_env_that_rescales_its_action_in_place_gets_the_same_plan(agent_class):
    def decide(rescale):
        def rule(state, action, rng):
            return state + 1, -abs(rescale(action)[0] - 3), state > 2

        env = World(rule)
        env.action_space = spaces.Box(-1, 1, (1,))
        return first_move(agent_class(seed=0), env)

    in_place = decide(lambda action: np.multiply(action, 10, out=action))
    np.testing.assert_equal(in_place, decide(lambda action: action * 10))
