"""What wrappers carry between episodes: saved, restored, and pooled for evaluation."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, TimeLimit
from hypothesis import given
from hypothesis import strategies as st

from ponder.envs import CartPole, Pendulum
from ponder.envs.wrapper_states import WrapperStates
from ponder.errors import PonderError, PonderWarning
from tests.batch_steppers.lasting_envs import Novelty


@given(st.lists(st.integers(1, 30), min_size=1, max_size=4))
def test_evaluation_has_the_frozen_statistics_of_all_envs_together(sizes):
    envs = [NormalizeObservation(NormalizeReward(CartPole())) for _ in sizes]
    samples = [np.random.default_rng(i).normal(i, 1, (n, 4)) for i, n in enumerate(sizes)]
    for env, sample in zip(envs, samples, strict=True):
        env.obs_rms.update(sample)
    WrapperStates.of(dict(enumerate(envs))).save(Path("states.json"))

    env, seen = NormalizeObservation(TimeLimit(CartPole(), 5)), np.concatenate(samples)
    env.obs_rms, before = envs[0].obs_rms, envs[0].obs_rms.count
    WrapperStates.load(Path("states.json")).prepare_for_evaluation(env)
    env.reset(seed=0)
    np.testing.assert_allclose(env.obs_rms.mean, seen.mean(axis=0), atol=1e-3)
    np.testing.assert_allclose(env.obs_rms.var, seen.var(axis=0), atol=1e-2)
    assert env.obs_rms.count == pytest.approx(len(seen), abs=1e-3)
    assert envs[0].obs_rms.count == before


def test_two_wrappers_of_one_class_keep_their_own_state():
    env, twin = (Novelty(Novelty(CartPole())) for _ in range(2))
    env.visits, env.env.visits = {(0, True): 1}, {(1, False): 2}
    WrapperStates.of({0: env}).restore({0: twin})
    assert (twin.visits, twin.env.visits) == ({(0, True): 1}, {(1, False): 2})


def test_a_class_that_only_shares_the_name_of_a_statistic_is_left_alone():
    class RunningMeanStd:
        n, mean, S = 0, 0.0, 0.0

    env = gymnasium.Wrapper(CartPole())
    env.rms = RunningMeanStd()
    assert WrapperStates.of({0: env}).by_env == {}


def test_an_evaluation_env_of_another_size_starts_afresh():
    trained = NormalizeObservation(NormalizeReward(CartPole()))
    trained.reset(seed=0), trained.step(0)
    env = NormalizeObservation(NormalizeReward(Pendulum()))
    with pytest.warns(PonderWarning, match="NormalizeObservation has another size"):
        WrapperStates.of({0: trained}).prepare_for_evaluation(env)
    assert env.reset(seed=0)[0].shape == (3,) and env.obs_rms.count == pytest.approx(1, abs=1e-3)
    assert env.env.return_rms.count == trained.env.return_rms.count > 1


@pytest.mark.parametrize("hold", [lambda env: env, lambda env: [env], lambda env: {"a": env}])
def test_the_wrappers_of_an_env_in_an_attribute_keep_their_state(hold):
    holders, inners = [gymnasium.Env(), gymnasium.Env()], []
    for holder in holders:
        inners.append(NormalizeReward(CartPole()))
        holder.inner, inners[-1].owner = hold(inners[-1]), holder
    inners[0].return_rms.update(np.array([2.0, 4.0]))
    WrapperStates.of({0: holders[0]}).restore({0: holders[1]})
    assert inners[1].return_rms.mean == pytest.approx(3, abs=1e-3)


def test_state_that_is_missing_or_cannot_be_saved_is_reported():
    class Forgetful(gymnasium.Wrapper):
        def get_lasting_state(self):
            return 1

    with pytest.warns(PonderWarning, match="no state for NormalizeReward"):
        WrapperStates({}).prepare_for_evaluation(NormalizeReward(CartPole()))
    with pytest.raises(PonderError, match="needs set_lasting_state"):
        WrapperStates.of({0: Forgetful(CartPole())})
    (env := Novelty(CartPole())).visits = print
    with pytest.raises(PonderError, match="state of Novelty cannot be saved"):
        WrapperStates.of({0: env})
