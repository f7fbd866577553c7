"""Networks whose files, in this folder, the first release wrote by running this script."""

from collections import OrderedDict
from functools import partial
from pathlib import Path

import numpy as np
from gymnasium import spaces

from ponder.data import LatentSignature, NetworkSignature, TensorSignature
from ponder.networks import KerasNetwork, LatentNetwork, mlp

FOLDER = Path(__file__).parent
HEADS = {"value": TensorSignature((1,)), "risk": TensorSignature((1,))}
ROWS = np.float32([[1, -2, 3, 0.5, 2], [0, 1, -1, 2, -3]])
TARGETS = {"value": ROWS[:, :1], "risk": ROWS[:, 1:2]}


def model_fn(signature, keys=("goal", "position"), heads=("risk", "value"), tower=None, **options):
    import keras

    layers = keras.layers
    inputs = [keras.Input(signature.input[key].shape, name=key) for key in keys]
    x = layers.Concatenate()([layers.Dense(tower)(x) for x in inputs] if tower else inputs)
    x = layers.Dense(3, options.get("activation", "tanh"))(x)
    outputs = [layers.Dense(options.get("width", 1), name=head)(x) for head in heads]
    return keras.Model(inputs, dict(zip(heads, outputs, strict=True)) if "a" in heads else outputs)


def case(make=model_fn, goal_size=2, mapping=dict, **options):
    """Return a network's factory, and a batch of its inputs."""
    inputs = mapping(position=ROWS[:, :2], goal=ROWS[:, -goal_size:])
    tensors = mapping((key, TensorSignature(rows.shape[1:])) for key, rows in inputs.items())
    signature = NetworkSignature(tensors, HEADS)
    return partial(KerasNetwork, signature, partial(make, **options), "sgd", seed=0), inputs


def latent_case():
    box = spaces.Box(-9, 9, (2,))
    signature = LatentSignature(spaces.Dict(position=box, goal=box), spaces.Discrete(2), 3)
    represent = partial(model_fn, keys=UNSORTED, heads=["latent"], width=3)
    inputs = signature.request(2, observation=case()[1])
    return partial(LatentNetwork, signature, (), represent, None, 2, seed=0), inputs


UNSORTED = "position", "goal"
# The first release matched these by position, and names would give another result.
BY_POSITION = {
    "heads": case(heads=("value", "risk")),
    "heads_in_keras": case(heads=("value", "risk"), activation="gelu"),
    "heads_of_other_names": case(heads=("a", "b")),
    "ordered_dict": case(mapping=OrderedDict),
}
# It trained these by name, and then its dense kernel swapped their inputs.
SWAPPED = {
    "inputs": case(keys=UNSORTED),
    "inputs_of_two_sizes": case(keys=UNSORTED, goal_size=3),
    "inputs_to_towers": case(keys=UNSORTED, tower=8),
    "latent": latent_case(),
}
# Keras, which reads names, ran the last two: that release's dense kernel could not.
BY_NAME = {
    "mlp": case(mlp, hidden_sizes=(3,)),
    "sorted": case(),
    "inputs_in_keras": case(keys=UNSORTED, activation="gelu"),
    "inputs_to_narrow_towers": case(keys=UNSORTED, tower=3),
}

if __name__ == "__main__":
    predictions = {}
    for name, (make, inputs) in (BY_POSITION | SWAPPED | BY_NAME).items():
        network = make()
        if name != "latent":
            network.train([(inputs, TARGETS)])
        network.save(FOLDER / f"{name}.npz")
        outputs = network.predict(inputs)
        predictions[name] = np.hstack([outputs[key] for key in sorted(outputs)])
    np.savez(FOLDER / "predictions.npz", **predictions)
