"""What wrappers carry between episodes: saved, restored, and pooled for evaluation."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, TimeLimit
from hypothesis import given
from hypothesis import strategies as st

from ponder.envs import CartPole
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
