"""Keras models for any network signature."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import gin

from ponder.data import NetworkSignature, TensorSignature, nested
from ponder.errors import PonderError, require_count, require_range
from ponder.networks.encoding import encoded_signature
from ponder.networks.keras.importing import import_keras


@gin.configurable(module="ponder.networks.architectures")
def mlp(
    network_signature: NetworkSignature,
    hidden_sizes: Sequence[int] = (64, 64),
    activation: Any = "relu",
    value_scale: float = 1.0,
    head_initializer: Any = "glorot_uniform",
) -> Any:
    """Dense layers over the flattened inputs, with one linear head for each output.

    Args:
        value_scale: Multiplies every head but the logits. Set it to the size of the
            returns, so that the weights need not grow to reach them.
        head_initializer: A Keras name. With "zeros", an untrained network has no
            preferences for a search to follow and then teach back to it.
    """
    inputs = _inputs(network_signature)
    features = nested.leaves(inputs)
    outputs = _heads(
        features, network_signature, hidden_sizes, activation, value_scale, head_initializer
    )
    return model_of(inputs, outputs)


@gin.configurable(module="ponder.networks.architectures")
def convnet(
    network_signature: NetworkSignature,
    filters: Sequence[int] = (32, 32),
    kernel_size: int | Sequence[int] = 3,
    strides: int | Sequence[int] = 1,
    hidden_sizes: Sequence[int] = (128,),
    activation: Any = "relu",
    value_scale: float = 1.0,
    head_initializer: Any = "glorot_uniform",
    padding: str = "same",
) -> Any:
    """Convolutions over each image, [height, width] or [height, width, channels].

    Other inputs join the result, which then goes through the layers of `mlp`.
    """
    layers = import_keras().layers
    inputs = _inputs(network_signature)
    shapes = [tuple(tensor.shape[1:]) for tensor in nested.leaves(inputs)]
    if not any(len(shape) in (2, 3) for shape in shapes):
        raise PonderError(f"convnet needs an image, but the inputs have shapes {shapes}.")
    features = []
    for tensor, shape in zip(nested.leaves(inputs), shapes, strict=True):
        if len(shape) == 2:
            tensor = layers.Reshape((*shape, 1))(tensor)
        for n_filters in filters if len(shape) in (2, 3) else ():
            tensor = layers.Conv2D(
                n_filters, kernel_size, strides, padding=padding, activation=activation
            )(tensor)
        features.append(tensor)
    outputs = _heads(
        features, network_signature, hidden_sizes, activation, value_scale, head_initializer
    )
    return model_of(inputs, outputs)


def model_of(inputs: Any, outputs: Any) -> Any:
    """Make a Keras model between two nests of tensors."""
    with warnings.catch_warnings():
        # Keras would like inputs named after their keys, which nested ones cannot be.
        warnings.filterwarnings("ignore", "When providing `inputs` as a dict")
        return import_keras().Model(inputs, outputs)


def _inputs(signature: NetworkSignature) -> Any:
    return nested.map_leaves(
        lambda tensor: import_keras().Input(tensor.shape), encoded_signature(signature.input)
    )


def _heads(
    features: list[Any],
    signature: NetworkSignature,
    hidden_sizes: Sequence[int],
    activation: Any,
    value_scale: float,
    head_initializer: Any,
) -> Any:
    require_range("value_scale", value_scale, 1e-12)
    if not isinstance(hidden_sizes, Sequence):
        raise PonderError(f"hidden_sizes must be a sequence, such as ({hidden_sizes},).")
    layers = import_keras().layers
    flat = [layers.Flatten()(tensor) for tensor in features]
    hidden = layers.Concatenate()(flat) if len(flat) > 1 else flat[0]
    for size in hidden_sizes:
        require_count("Each of hidden_sizes", size)
        hidden = layers.Dense(size, activation)(hidden)

    def head(tensor: TensorSignature) -> Any:
        output = layers.Dense(math.prod(tensor.shape), kernel_initializer=head_initializer)(hidden)
        if value_scale != 1 and not tensor.logits:
            output = layers.Rescaling(value_scale)(output)
        return output if len(tensor.shape) == 1 else layers.Reshape(tensor.shape)(output)

    return nested.map_leaves(head, signature.output)
