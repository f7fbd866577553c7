"""No row is evaluated twice, and any function can be a network."""

from functools import partial

import gin
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ponder.data import nested
from ponder.envs import CartPole
from ponder.errors import PonderError
from ponder.networks import FunctionNetwork
from ponder.networks.inference import cache
from ponder.runner import Runner
from tests.helpers import PLANNERS


def outputs_of(batch):
    cell, flags = batch["cell"], batch["flags"]
    return 0.5 * cell[:, None] + flags.sum(axis=1, keepdims=True), {"odd": cell % 2 == 1}


@given(
    batches=st.lists(st.lists(st.tuples(st.integers(0, 5), st.booleans()), max_size=9), max_size=8),
    size=st.sampled_from([None, 0, 1, 4, 100]),
)
def test_every_row_gets_its_own_result_and_is_sent_as_seldom_as_the_cache_allows(batches, size):
    sent = []

    def fn(batch):
        sent.append(list(zip(batch["cell"].tolist(), batch["flags"][:, 0].tolist(), strict=True)))
        return outputs_of(batch)

    network = FunctionNetwork(fn, cache_size=size)
    for rows in batches:
        cells, flags = np.array(rows, int).reshape(-1, 2).T
        batch = {"cell": cells, "flags": np.column_stack([flags, 1 - flags]).astype(bool)}
        found = network.predict(batch)
        nested.map_leaves(
            partial(np.testing.assert_array_equal, strict=True), found, outputs_of(batch)
        )
        found[0][:] = -1  # The cache must keep a copy.
        assert size is None or len(network._cache._results) <= size
    everything = [row for rows in sent for row in rows]
    assert len(everything) + network._count_repeats() == sum(map(len, batches))
    if size is None:
        assert sent == batches
    elif size == 0:
        assert sent == [list(dict.fromkeys(rows)) for rows in batches]
    elif size == 100:
        assert sorted(everything) == sorted({row for rows in batches for row in rows})


def test_new_params_empty_the_cache():
    network, rows = FunctionNetwork(lambda x, gain: gain * x, cache_size=9), np.ones((2, 1))
    for gain in (2, 3):
        network.params = gain
        assert network.predict(rows).tolist() == [[gain], [gain]]


def test_equal_bytes_of_another_type_are_another_row():
    network, one = FunctionNetwork(lambda x: x + 0.0, cache_size=9), np.ones((1, 1), np.int64)
    assert network.predict(one) == 1 and network.predict(one.view(np.float64)) < 1e-300


def test_results_may_change_their_type_as_json_does():
    network = FunctionNetwork(lambda x: [v if v % 1 else int(v) for v in x.tolist()], cache_size=9)
    for rows in ([1.0], [1.0, 2.5], [1.0, 2.5], [3.0, 3.0], [2.5, 3.0]):
        assert network.predict(np.array(rows)).tolist() == rows


def test_the_cache_is_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 100_000)
    rows = cache.RowCache()
    for index in range(100):
        rows.predict([np.full((1, 1000), index, np.float32)], lambda inputs: [inputs[0][:, :1]])
    assert 10 <= len(rows._results) <= 25


def test_text_is_passed_on_and_lists_of_numbers_are_arrays():
    network = FunctionNetwork(lambda words: [[[len(w)] for w in words], [[0.5, 1]] * len(words)])
    values, logits = network.predict(np.array(["a", "abc"], object))
    assert values.tolist() == [[1], [3]] and logits.shape == (2, 2)


@pytest.mark.parametrize("fn", [lambda x: None, lambda x: x[:1], lambda x: 1.0, lambda x: (x, "a")])
def test_a_function_that_gives_no_row_for_each_input_is_refused(fn):
    with pytest.raises(PonderError, match="one row of each output for each of its 2"):
        FunctionNetwork(fn).predict(np.eye(2))


def test_a_runner_plays_with_a_bound_function():
    def lean(observations):
        tilt = observations[:, 2] + observations[:, 3]
        return -(tilt[:, None] ** 2), 100 * np.column_stack([-tilt, tilt])

    gin.bind_parameter("FunctionNetwork.fn", lean)
    agent_class = partial(PLANNERS["policy_value"], 2)
    runner = Runner("run", partial(CartPole, 100), agent_class, FunctionNetwork, n_epochs=1, seed=0)
    runner.run(quiet=True)
    assert runner.evaluate(2, search=False).return_mean == 100
