"""Taking a Keras model's training steps, many to a call where the back end allows."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ponder.data import nested
from ponder.errors import PonderError
from ponder.networks.base import IndependentBatches
from ponder.networks.keras.importing import import_keras

# The arguments of `train_on_batch`: inputs, and then any labels and row weights.
Step = tuple[Any, ...]
# Takes steps of equal shapes, and returns the losses of each.
TakeSteps = Callable[[list[Step]], list[dict[str, float]]]

MAX_RUN_BYTES = 1 << 25


def mean_losses(
    batches: Iterable[Any], step_for: Callable[[Any], Step], take_steps: TakeSteps
) -> dict[str, float]:
    """Take one step on each batch. Only batches that cannot depend on a step are drawn early."""
    history: list[dict[str, float]] = []
    steps = map(step_for, batches)
    may_look_ahead = isinstance(batches, Sequence | IndependentBatches)
    for run in _runs_of(steps) if may_look_ahead else ([step] for step in steps):
        for losses in take_steps(run):
            if not math.isfinite(losses["loss"]):
                raise PonderError(
                    f"The network's training loss is {losses['loss']}. Look for NaN in "
                    "the targets and observations, or lower the learning rate."
                )
            history.append(losses)
    names = history[0] if history else ()
    return {name: float(np.mean([losses[name] for losses in history])) for name in names}


def _runs_of(steps: Iterable[Step]) -> Iterator[list[Step]]:
    """Gather consecutive steps of equal shapes, within a bound on their memory."""
    for _, alike in itertools.groupby(steps, lambda step: [a.shape for a in nested.leaves(step)]):
        for first in alike:
            n_bytes = sum(array.nbytes for array in nested.leaves(first))
            yield [first, *itertools.islice(alike, MAX_RUN_BYTES // (n_bytes + 1))]  # noqa: B031


def one_by_one(model: Any) -> TakeSteps:
    """Use Keras's own call for each step."""
    return lambda steps: [model.train_on_batch(*step, return_dict=True) for step in steps]


def fastest_for(model: Any) -> TakeSteps:
    """On TensorFlow, loop over Keras's step inside one graph: a call costs more than a step."""
    if import_keras().backend.backend() != "tensorflow" or model.run_eagerly:
        return one_by_one(model)
    import tensorflow as tf

    names: list[str] = []

    def take_step(step: Any) -> Any:
        model.reset_metrics()
        losses = model.train_step(step)
        names[:] = sorted(losses)
        return tf.stack([tf.cast(losses[name], tf.float32) for name in names])

    if model.jit_compile:
        take_step = tf.function(take_step, autograph=False, jit_compile=True)

    def take_all(stacked: Any) -> Any:
        return tf.map_fn(take_step, stacked, fn_output_signature=tf.float32, parallel_iterations=1)

    graph = tf.function(take_all, autograph=False, reduce_retracing=True)

    def take_steps(steps: list[Step]) -> list[dict[str, float]]:
        if not names:
            _make_variables(model, *steps[0][1:2])
        rows = graph(nested.stack(steps)).numpy().tolist()
        return [dict(zip(names, row, strict=True)) for row in rows]

    return take_steps


def _make_variables(model: Any, labels: Sequence[np.ndarray] = ()) -> None:
    """Build the optimiser and any compiled losses: a loop in a graph may not make variables."""
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    if labels:
        ops = import_keras().ops
        outputs = [ops.ones((len(labels[0]), *output.shape[1:])) for output in model.outputs]
        model.compute_loss(y=list(map(ops.convert_to_tensor, labels)), y_pred=outputs)
