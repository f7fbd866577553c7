import numpy as np
import pytest

from ponder import testing
from ponder.data import NetworkRequest, NetworkSignature, TensorSignature
from ponder.networks import DummyNetwork
from tests.helpers import run_python


def ask(request):
    return (yield request)


def test_each_driver_gives_its_answer():
    batch = {"x": np.ones((3, 5))}
    signature = NetworkSignature(None, (TensorSignature((2,), np.int32),))
    assert testing.run_with_dummy_network(ask(batch)).tolist() == [[0]] * 3
    (output,) = testing.run_with_dummy_network_prediction(ask(batch), signature)
    assert output.shape == (3, 2) and output.dtype == np.int32
    assert testing.run_with_dummy_network_prediction(ask(batch), None) is batch
    network_fn, _ = testing.run_with_dummy_network_response(ask(NetworkRequest()))
    assert isinstance(network_fn(), DummyNetwork)


@pytest.mark.parametrize(
    ("driver", "request_"),
    [
        (testing.run_without_suspensions, None),
        (testing.run_with_dummy_network, NetworkRequest()),
        (testing.run_with_dummy_network_response, np.ones(1)),
    ],
)
def test_an_unexpected_request_fails_the_test(driver, request_):
    with pytest.raises(AssertionError):
        driver(ask(request_))


def test_tabular_states_may_have_names():
    env = testing.TabularEnv("home", 2, {"home": {1: ("away", 2.0, True)}})
    assert env.reset() == (0, {})
    assert env.action_masks().tolist() == [False, True]
    assert env.step(1) == (1, 2.0, True, False, {})


def test_dummy_runs_import_no_heavy_library():
    script = """
import sys, ponder
ponder.train("cartpole_dummy", quiet=True)
print(sorted({"tensorflow", "keras", "ray"} & sys.modules.keys()))
"""
    assert run_python("-c", script).strip() == "[]"
