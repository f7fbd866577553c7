"""How the first release matched a dict's parts to a model's inputs, for the files it wrote."""

import itertools
import math
from typing import Any

from ponder.data import nested
from ponder.data.nested import Nest
from ponder.networks.inference.dense import RESCALE
from ponder.networks.keras.export import dense_layout, is_graph, matched
from ponder.networks.keras.importing import import_keras


def with_sorted_keys(signature: Nest) -> Nest:
    """Make each OrderedDict a dict. That release gave its parts, in order, to the sorted keys."""
    if isinstance(signature, dict):
        plain: Nest = {key: with_sorted_keys(part) for key, part in signature.items()}
        shapes = [[tensor.shape for tensor in nested.leaves(nest)] for nest in (plain, signature)]
        return plain if shapes[0] == shapes[1] else signature  # It could not train the others.
    return tuple(map(with_sorted_keys, signature)) if type(signature) is tuple else signature


def inputs_by_position(inner: Any, given: Nest) -> Nest | None:
    """Arrange `given` as that release's dense kernel fed it to a model, unless names agree.

    Keras read names even then, so there is no difference for a model that the kernel left to it.
    That kernel ran no nested graph, and no `Concatenate` that has to copy.
    """
    keras, inputs = import_keras(), nested.leaves(given)
    if not is_graph(inner) or any(map(is_graph, inner.layers)):
        return None
    try:
        if list(map(id, matched(inner.input, given))) == list(map(id, inputs)):
            return None
        operations = dense_layout(inner, inputs).operations
    except Exception:  # That release left such a model to Keras, or failed on it.
        return None
    n_rescalings = sum(isinstance(x, keras.layers.Rescaling) for x in inner._flatten_layers())
    if sum(operation.kind == RESCALE for operation in operations) > n_rescalings:
        return None  # The others are copies.
    shapes = [tensor.shape[1:] for tensor in inner.inputs]
    if shapes != [tensor.shape[1:] for tensor in inputs]:  # The kernel read them as one row.
        row = keras.ops.concatenate([keras.layers.Flatten()(x) for x in inputs], axis=1)
        parts = keras.ops.split(row, list(itertools.accumulate(map(math.prod, shapes[:-1]))), 1)
        inputs = [keras.layers.Reshape(s)(x) for s, x in zip(shapes, parts, strict=True)]
    return keras.tree.pack_sequence_as(inner.input, inputs)
