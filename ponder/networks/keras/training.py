"""Taking a Keras model's training steps, many to a call where the back end allows."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ponder.data import nested
from ponder.networks.keras.importing import import_keras

# Lists of inputs and of labels, and one of row weights or None.
Step = tuple[list[np.ndarray], list[np.ndarray], list[np.ndarray] | None]
# Takes steps of equal shapes, and returns the losses of each.
TakeSteps = Callable[[list[Step]], list[dict[str, float]]]

MAX_RUN_BYTES = 1 << 25


def runs_of(steps: Iterable[Step]) -> Iterator[list[Step]]:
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
            _make_variables(model, steps[0][1])
        stacked = nested.stack([step if step[2] else step[:2] for step in steps])
        return [dict(zip(names, row, strict=True)) for row in graph(stacked).numpy().tolist()]

    return take_steps


def _make_variables(model: Any, labels: list[np.ndarray]) -> None:
    """A loop in a graph may not make any."""
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    keras = import_keras()
    outputs = [keras.ops.ones((len(labels[0]), *out.shape[1:])) for out in model.outputs]
    model.compute_loss(y=list(map(keras.ops.convert_to_tensor, labels)), y_pred=outputs)
