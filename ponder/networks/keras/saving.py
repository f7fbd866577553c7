"""Writing the whole state of Keras networks to one file, and reading it back."""

import contextlib
import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from ponder.errors import PonderWarning
from ponder.networks.base import PathLike, load_arrays, require_shapes, save_arrays

# An empty array that the first release's files lack. It matched heads by position.
_MARK = "matched_by_name"


def variables_of(model: Any) -> list[Any]:
    """List the weights, the random states of layers such as dropout, and the optimiser's."""
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    skipped = set(map(id, [*model.weights, *model.metrics_variables]))
    seeds = [variable for variable in model.variables if id(variable) not in skipped]
    return [*model.weights, *seeds, *model.optimizer.variables]


def save_networks(path: PathLike, networks: Sequence[Any], others: Sequence[Any] = ()) -> None:
    """Write the variables of each `KerasNetwork`, and then any other arrays."""
    models = [network._current_model() for network in networks]
    arrays = [variable.numpy() for variable in itertools.chain(*map(variables_of, models))]
    marks = {} if any(network._by_position for network in networks) else {_MARK: np.empty(0)}
    save_arrays(path, [*arrays, *others], **marks)


def restore_networks(
    path: PathLike, networks: Sequence[Any], others: Sequence[Any] = ()
) -> list[np.ndarray]:
    """Read what `save_networks` wrote, and return the arrays that stand for `others`."""
    arrays, variables = load_arrays(path), []
    with np.load(path) as stored, contextlib.ExitStack() as stack:
        for network in networks:
            stack.enter_context(network._matching(by_position=_MARK not in stored.files))
            variables += variables_of(stack.enter_context(network._changing()))
        require_shapes(arrays, [*variables, *others], f"The arrays in {path}")
        for variable, array in zip(variables, arrays, strict=False):
            variable.assign(array)
    for network in networks:
        network._refresh_statistics()
    if any(network._by_position for network in networks):
        warnings.warn(
            f"The network in {path} dates from Ponder's first release, which matched this model's "
            "heads, or an OrderedDict's parts, by position. So that it predicts what it did, it "
            "goes on doing so, whatever their names. To match by name, give a new network "
            "`list(network.params)`, or start a new run.",
            PonderWarning,
            stacklevel=1,
        )
    return arrays[len(variables) :]
