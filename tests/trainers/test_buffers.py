"""TransitionBuffer, prioritised replay and sequences."""

import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ponder.data import Episode, NetworkSignature, TensorSignature, Transition
from ponder.errors import PonderError
from ponder.networks import KerasNetwork, mlp
from ponder.trainers import BalancedReplay, PrioritizedReplay, SupervisedTrainer, UniformReplay
from ponder.trainers.replay_buffer import TransitionBuffer, replay_buffer

NUMBER = TensorSignature((), np.int64)


def batch(start, n):
    numbers = np.arange(start, start + n) + 0.1
    states = np.outer(numbers, [1, 2, 3])
    return {"start_state": states, "end_state": -states, "action": states[:, :2], "reward": numbers}


@given(st.integers(1, 9), st.lists(st.integers(0, 25), max_size=6), st.booleans())
def test_a_transition_buffer_is_a_ring(capacity, sizes, save_reward):
    buffer = replay_buffer(True, capacity, 0, 3, 2, save_reward)
    slots, total = {}, 0
    for size in sizes:
        buffer.add_data(batch(total, size))
        slots |= {number % capacity: number for number in range(total, total + size)}
        total += size
    keys = ["start_state", "end_state", "action", "reward"][: 3 + save_reward]
    kept = [slots[slot] for slot in sorted(slots)]
    np.testing.assert_equal(buffer.get_all_data(), {k: batch(0, total)[k][kept] for k in keys})
    assert buffer._current_id == total % capacity and buffer._data_key == keys
    assert buffer.get_current_size() == buffer._occupied_size == min(total, capacity)
    assert buffer._data["reward"].shape == (capacity * save_reward,)


def test_it_samples_uniformly_from_its_own_generator_and_gives_copies():
    buffer = TransitionBuffer(True, 10, 7, 3, 2, True, dtype=np.float32)
    buffer.add_data(batch(0, 4))
    buffer.get_all_data()["reward"][:] = -1
    sample, rows = buffer.get_data(50), np.random.RandomState(7).randint(4, size=50)
    np.testing.assert_equal(sample, {k: v[rows].astype(np.float32) for k, v in batch(0, 4).items()})
    assert sample["action"].dtype == np.float32 and set(rows) == {0, 1, 2, 3}


def test_an_unused_buffer_stays_empty():
    buffer = TransitionBuffer(False, 10, 0, 3, 2)
    buffer.add_data(batch(0, 4))
    assert buffer._buffer_size == buffer.get_current_size() == len(buffer._data["action"]) == 0
    with pytest.raises(PonderError, match="empty"):
        buffer.get_data(1)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"start_state": np.ones((2, 3))}, "lacks.*end_state"),
        (batch(0, 2) | {"reward": np.ones(3)}, "unequal lengths"),
        (batch(0, 2) | {"action": np.ones((2, 5))}, "takes arrays of shapes"),
        (batch(0, 2) | {"reward": ["a", "b"]}, "must hold numbers"),
    ],
)
def test_a_bad_batch_changes_nothing(bad, message):
    buffer = TransitionBuffer(True, 3, 0, 3, 2, True)
    buffer.add_data(batch(5, 3))
    with pytest.raises(ValueError, match=message):
        buffer.add_data(bad)
    np.testing.assert_equal((buffer.get_all_data(), buffer._current_id), (batch(5, 3), 0))


@pytest.mark.parametrize("replay_class", [UniformReplay, BalancedReplay, PrioritizedReplay])
@given(st.integers(2, 20), st.lists(st.integers(1, 12), min_size=1, max_size=8), st.integers(1, 6))
def test_sequences_stay_within_their_episode(replay_class, capacity, lengths, length):
    replay = replay_class({"episode": NUMBER, "step": NUMBER}, capacity, seed=0)
    for number, n in enumerate(lengths):
        rows = {"episode": np.full(n, number), "step": np.arange(n)}
        replay.add(rows, Episode(None, 0, solved=number % 2))
    rows, is_real = replay.sample_sequences(30, length)
    assert (rows["episode"] == rows["episode"][:, :1]).all()
    steps, last = rows["step"][:, :1] + np.arange(length), np.array(lengths)[rows["episode"]] - 1
    np.testing.assert_equal((rows["step"], is_real), (np.minimum(steps, last), steps <= last))


@pytest.mark.parametrize("capacity", [4, 7, 100])
def test_draws_follow_priorities_and_weights_undo_them(capacity):
    replay = PrioritizedReplay(NUMBER, capacity, alpha=0.5, beta=1, seed=0)
    ids = replay.add(np.arange(3))
    replay.set_errors(ids, [1, -4, 16])
    replay.add(np.array([3]))  # As urgent as the worst so far.
    twin = PrioritizedReplay(NUMBER, capacity, alpha=0.5, beta=1)
    twin.set_state(replay.get_state())
    drawn = replay.draw(20_000)
    np.testing.assert_equal(twin.draw(20_000), drawn)
    assert np.bincount(drawn) / 20_000 == pytest.approx(np.array([1, 2, 4, 4]) / 11, abs=0.01)
    assert replay.weights(np.arange(4)) == pytest.approx([1, 0.5, 0.25, 0.25], abs=1e-3)
    for bad in ([0], [np.nan]), ([50], [1.0]), ([0, 1], [1.0]):
        with pytest.raises(PonderError, match="set_errors"):
            replay.set_errors(*bad)


@pytest.mark.parametrize(("beta", "expected"), [(1, 1.0), (0, 2.5)])
def test_a_trainer_sets_priorities_and_weighs_its_loss(beta, expected):
    # One input, with targets whose mean is 1. Drawing by error alone settles where
    # 9x² = (10 - x)², at 2.5.
    signature = NetworkSignature(TensorSignature((1,)), TensorSignature((1,)))
    network = KerasNetwork(signature, lambda s: mlp(s, ()), "sgd", 0.05, seed=0)
    trainer = SupervisedTrainer(
        signature, None, 256, 150, lambda row: PrioritizedReplay(row, 10, 1, beta), seed=0
    )
    steps = Transition(
        np.zeros((10, 1)), None, np.zeros(10), None, None, {"value": 10 * np.eye(10)[0]}
    )
    trainer.add_episode(Episode(steps, 0))
    trainer.train_epoch(network)
    assert network.predict(np.zeros((1, 1)))[0, 0] == pytest.approx(expected, abs=0.25)


def test_a_copy_of_prioritized_replay_keeps_its_priorities():
    replay = copy.deepcopy(PrioritizedReplay(TensorSignature((1,)), 10, alpha=1, beta=1))
    ids = replay.add(np.ones((2, 1), np.float32))
    replay.set_errors(ids, [1, 10])
    assert replay.weights(ids) == pytest.approx([1, 0.1], rel=0.01)


@pytest.mark.parametrize(
    ("rewards", "cause"),
    [([None, 1], "numbers"), ([[1], [1, 2]], "shape"), ([-1, 0], "uint8"), ([0.5, 0], "uint8")],
)
def test_values_that_a_transition_buffer_would_change_are_refused(rewards, cause):
    buffer = TransitionBuffer(True, 4, 0, 1, 1, save_reward=True, dtype=np.uint8)
    with pytest.raises(PonderError, match=cause):
        buffer.add_data(dict.fromkeys(buffer._data_key, np.ones((2, 1))) | {"reward": rewards})
    assert buffer.get_current_size() == 0
