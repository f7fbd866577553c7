"""A file from the first release predicts what it was trained to."""

import pickle

import numpy as np
import pytest

from ponder.errors import PonderError, PonderWarning
from tests.networks.stored_networks.cases import BY_NAME, BY_POSITION, FOLDER, SWAPPED, TARGETS

pytestmark = pytest.mark.filterwarnings("error::ponder.errors.PonderWarning")


def predicts_as_stored(network, name):
    outputs = network.predict((BY_NAME | BY_POSITION | SWAPPED)[name][1])
    with np.load(FOLDER / "predictions.npz") as stored:
        return np.allclose(
            np.hstack([outputs[k] for k in sorted(outputs)]), stored[name], atol=1e-5
        )


def restored(network, path):
    with pytest.warns(PonderWarning, match="by position"):
        network.restore(path)
    return network


@pytest.mark.parametrize("name", BY_POSITION)
def test_matching_by_position_is_kept_in_clones_params_and_later_files(name):
    make = BY_POSITION[name][0]
    network, worker = restored(make(), FOLDER / f"{name}.npz"), make()
    worker.params = pickle.loads(pickle.dumps(network.params))
    worker.save("later")
    for each in (network, network.clone(), worker, restored(make(), "later")):
        assert predicts_as_stored(each, name)


@pytest.mark.parametrize("name", BY_NAME)
def test_where_the_matchings_agree_nothing_is_said(name):
    network = BY_NAME[name][0]()
    network.restore(FOLDER / f"{name}.npz")
    assert predicts_as_stored(network, name) and not network.params.by_position


@pytest.mark.parametrize("name", SWAPPED)
def test_named_inputs_are_matched_as_they_were_trained(name):
    make, inputs = SWAPPED[name]
    network, by_name = make(), make()
    network.restore(FOLDER / f"{name}.npz")
    by_name.params = list(network.params)
    np.testing.assert_equal(network.predict(inputs), by_name.predict(inputs))
    assert not predicts_as_stored(network, name)


@pytest.mark.parametrize("name", ["heads", "ordered_dict"])
def test_a_network_in_use_takes_the_matching_of_each_file_and_trains_by_it(name):
    make, inputs = BY_POSITION[name]
    network, old = make(), restored(make(), FOLDER / f"{name}.npz")
    network.params = list(old.params)  # Bare arrays say nothing of a matching.
    assert not predicts_as_stored(network, name)
    by_name = network.predict(inputs)
    network.save("new")

    assert predicts_as_stored(restored(network, FOLDER / f"{name}.npz"), name)
    errors = {key: np.mean((y - TARGETS[key]) ** 2) for key, y in network.predict(inputs).items()}
    losses = network.train([(inputs, TARGETS)])
    assert {key: losses[f"{key}_loss"] for key in errors} == pytest.approx(errors, rel=1e-4)

    network.restore("new")
    np.testing.assert_equal(network.predict(inputs), by_name)


def test_a_refused_file_changes_nothing():
    make, inputs = BY_POSITION["heads"]
    network = make()
    network.params = [weights + 1 for weights in network.params]
    before = network.predict(inputs)
    with pytest.raises(PonderError, match="have shapes"):
        network.restore(FOLDER / "inputs_to_towers.npz")
    np.testing.assert_equal(network.predict(inputs), before)
