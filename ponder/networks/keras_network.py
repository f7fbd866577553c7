"""A network that trains in Keras, and predicts without it where it can."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import gin
import numpy as np

from ponder.data import NetworkSignature, TensorSignature, nested
from ponder.data.nested import Nest
from ponder.errors import PonderError, require_callable, require_range, suggestion
from ponder.networks._keras import has_gpu, import_keras, seeded_layers
from ponder.networks._training import Step, TakeSteps, fastest_for, one_by_one, runs_of
from ponder.networks.architectures import mlp
from ponder.networks.base import (
    Batch,
    IndependentBatches,
    PathLike,
    TrainableNetwork,
    load_arrays,
    require_shapes,
    save_arrays,
)
from ponder.networks.dense import DenseLayout, DenseModel
from ponder.networks.dense_export import dense_layout
from ponder.networks.encoding import Encoder, encoded_signature

# Keras may compile once for each batch size, so batches are padded to one of these.
BATCH_SIZES = (1, 4, 16, 32, 64, 128, 256, 512)
GPU_BATCH_SIZES = (*BATCH_SIZES, 1024, 2048, 4096)
# With more weights than this, a dense model is left to Keras if that has a GPU.
MAX_WEIGHTS_BESIDE_A_GPU = 1_000_000


class Weights(list[np.ndarray]):
    """A model's weights. A dense model's bring its layout, and so need no Keras."""

    def __init__(self, arrays: Iterable[Any], layout: DenseLayout | None = None) -> None:
        super().__init__(arrays)
        self.layout = layout


@gin.configurable
class KerasNetwork(TrainableNetwork):
    """Wraps the Keras model that `model_fn` builds, on first need.

    Inputs are encoded before the model sees them: labels become one-hot, and uint8 is
    scaled to [0, 1]. `model_fn` is given the signature of the encoded inputs.

    Args:
        optimizer: A Keras name, or an optimiser whose settings are copied.
        learning_rate: Overrides the optimiser's own.
        loss: A Keras loss or its name, or one for each output. By default,
            cross-entropy for logits and squared error for the rest.
        loss_weights: One for each output.
        seed: For the initial weights and for layers such as dropout.
    """

    network_signature: NetworkSignature

    def __init__(
        self,
        network_signature: NetworkSignature,
        model_fn: Callable[[NetworkSignature], Any] = mlp,
        optimizer: Any = "adam",
        learning_rate: float | None = None,
        loss: Any = None,
        loss_weights: Any = None,
        seed: int | None = None,
    ) -> None:
        if network_signature is None:
            raise PonderError("KerasNetwork needs a signature, and the agent gave none.")
        super().__init__(network_signature)
        if learning_rate is not None:
            require_range("learning_rate", learning_rate, 0)
        require_callable("model_fn", model_fn)
        self._model_fn, self._seed = model_fn, seed
        self._optimizer, self._learning_rate = optimizer, learning_rate
        self._outputs: list[TensorSignature] = nested.leaves(network_signature.output)
        self._names = _head_names(network_signature.output)
        self._losses = self._for_each_output("loss", loss)
        self._loss_weights = self._for_each_output("loss_weights", loss_weights)
        self._encode = Encoder(network_signature.input)
        self._model: Any = None
        self._take_steps: TakeSteps | None = None
        self._handed_out = False
        self._layout: DenseLayout | None = None
        self._dense: DenseModel | None = None
        # Params that were set and that the Keras model has not yet been given.
        self._pending: Weights | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_take_steps": None}  # A copy's would train this one's model.

    @property
    def model(self) -> Any:
        """The compiled Keras model, from a list of encoded inputs to a list of outputs."""
        self._handed_out = True
        return self._current_model()

    @property
    def params(self) -> Weights:
        """A copy of the weights, as a list of arrays."""
        if self._pending is not None:
            return copy.deepcopy(self._pending)
        return Weights(self._current_model().get_weights(), self._layout)

    @params.setter
    def params(self, params: Sequence[np.ndarray]) -> None:
        arrays = [np.array(array) for array in params]
        layout = getattr(params, "layout", None)
        if layout is None or self._model is not None:
            require_shapes(arrays, self._current_model().weights, "The params")
            layout = self._layout
        self._pending, self._layout, self._dense = Weights(arrays, layout), layout, None

    def reseed(self, seed: int) -> None:
        if self._seed is None:
            self._seed = seed

    def clone(self) -> "KerasNetwork":
        twin = copy.copy(self)
        twin._model, twin._handed_out = None, False
        twin.params = self.params
        return twin

    def predict(self, inputs: Nest) -> Nest:
        dense, encoded = self._dense_model(), self._encode(inputs)
        outputs = dense.predict(encoded) if dense else self._call(encoded)
        return nested.rebuild(self.network_signature.output, outputs)

    def train(self, batches: Iterable[Batch]) -> dict[str, float]:
        history: list[dict[str, float]] = []
        steps = map(self._step_for, batches)
        may_look_ahead = isinstance(batches, Sequence | IndependentBatches)
        for run in runs_of(steps) if may_look_ahead else ([step] for step in steps):
            with self._changing() as model:
                self._take_steps = self._take_steps or fastest_for(model)
                # Whoever holds the model may have compiled it again.
                history += (one_by_one(model) if self._handed_out else self._take_steps)(run)
            for losses in history[-len(run) :]:
                if not math.isfinite(losses["loss"]):
                    raise PonderError(
                        f"The network's training loss is {losses['loss']}. Look for NaN in "
                        "the targets and observations, or lower the learning rate."
                    )
        names = history[0] if history else ()
        return {name: float(np.mean([step[name] for step in history])) for name in names}

    def save(self, path: PathLike) -> None:
        save_arrays(path, self._get_state())

    def restore(self, path: PathLike) -> None:
        self._set_state(load_arrays(path), f"The arrays in {path}")

    def _get_state(self) -> list[np.ndarray]:
        return [variable.numpy() for variable in self._variables()]

    def _set_state(self, arrays: Sequence[np.ndarray], source: str) -> None:
        with self._changing():
            require_shapes(arrays, variables := self._variables(), source)
            for variable, array in zip(variables, arrays, strict=True):
                variable.assign(array)

    def _step_for(self, batch: Batch) -> Step:
        inputs, targets, *weighing = batch
        labels = self._labels(nested.leaves_like(self.network_signature.output, targets))
        weights = None
        if weighing:  # One array for all of the outputs, or one for each.
            weights = [np.asarray(part, np.float32) for part in nested.leaves(weighing)]
            weights *= len(labels) // len(weights)
        return self._encode(inputs), labels, weights

    def _labels(self, targets: list[Any]) -> list[np.ndarray]:
        """Turn each output's targets into what its loss takes."""
        return [np.asarray(target, np.float32) for target in targets]

    @contextlib.contextmanager
    def _changing(self) -> Iterator[Any]:
        """Give the Keras model to code that changes its weights."""
        try:
            yield self._current_model()
        finally:
            self._dense = None

    def _current_model(self) -> Any:
        if self._model is None:
            self._build()
        if self._pending is not None:
            pending, self._pending = self._pending, None
            require_shapes(pending, self._model.weights, "The params")
            self._model.set_weights(pending)
        return self._model

    def _dense_model(self) -> DenseModel | None:
        if self._handed_out and self._dense:  # Whoever holds the model may have changed it.
            self._current_model()
            self._dense.load(self.params)
        if self._dense is None:
            if self._model is None and self._layout is None:
                self._build()
            if self._layout is not None:
                signature = self.network_signature.input
                self._dense = DenseModel(self._layout, self.params, signature)
        return self._dense

    def _variables(self) -> list[Any]:
        """The weights, the random states of layers such as dropout, and the optimiser's."""
        model = self._current_model()
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        skipped = set(map(id, [*model.weights, *model.metrics_variables]))
        seeds = [variable for variable in model.variables if id(variable) not in skipped]
        return [*model.weights, *seeds, *model.optimizer.variables]

    def _call(self, encoded: list[np.ndarray]) -> list[np.ndarray]:
        chunks, sizes = [], GPU_BATCH_SIZES if has_gpu() else BATCH_SIZES
        for start in range(0, max(len(encoded[0]), 1), sizes[-1]):
            parts = [batch[start : start + sizes[-1]] for batch in encoded]
            n = len(parts[0])
            size = next(size for size in sizes if size >= n)
            parts = [np.pad(p, [(0, size - n)] + [(0, 0)] * (p.ndim - 1)) for p in parts]
            outputs = nested.leaves(self._current_model().predict_on_batch(parts))
            chunks.append([output[:n] for output in outputs])
        return nested.concatenate(chunks)

    def _build(self) -> None:
        keras = import_keras()
        given = self.network_signature
        signature = NetworkSignature(
            encoded_signature(given.input), nested.rebuild(given.output, self._outputs)
        )
        inputs = [keras.Input(tensor.shape) for tensor in nested.leaves(signature.input)]
        with seeded_layers(int(np.random.default_rng(self._seed).integers(2**31))):
            try:
                inner = self._model_fn(signature)
            except ValueError as error:
                if "Could not interpret" not in str(error):  # A misspelt Keras name.
                    raise
                raise PonderError(str(error)) from None
            outputs = keras.tree.flatten(inner(nested.rebuild(signature.input, inputs)))
        shapes = [tuple(output.shape[1:]) for output in outputs]
        if shapes != (expected := [tensor.shape for tensor in self._outputs]):
            raise PonderError(
                f"The model's output has the wrong shape: the agent needs {expected}, "
                f"and model_fn gives {shapes}."
            )
        named = [
            keras.layers.Identity(name=name)(output)
            for name, output in zip(self._names, outputs, strict=True)
        ]
        model = keras.Model(inputs, named)
        model.compile(
            _make_optimizer(self._optimizer, self._learning_rate),
            list(map(_make_loss, self._losses, self._outputs)),
            [1.0 if weight is None else weight for weight in self._loss_weights],
        )
        self._model = model
        suits_gpu = model.count_params() > MAX_WEIGHTS_BESIDE_A_GPU and has_gpu()
        self._layout = None if suits_gpu else dense_layout(inner, model.weights, inputs, outputs)

    def _for_each_output(self, name: str, given: Any) -> list[Any]:
        if isinstance(given, dict):
            output = self.network_signature.output
            names = sorted(output) if isinstance(output, dict) else self._names
            if sorted(given) != sorted(names):
                raise PonderError(f"{name} has the keys {sorted(given)}, and the outputs {names}.")
            given = [given[key] for key in names]
        if not isinstance(given, tuple | list):
            return [given] * len(self._outputs)
        if len(given) != len(self._outputs):
            raise PonderError(f"{name} has {len(given)} entries for {len(self._outputs)} outputs.")
        return list(given)


def dense_model_of(network: Any) -> DenseModel | None:
    """Return the dense model that is all there is to `network.predict`, if any."""
    if getattr(network.predict, "__func__", None) is KerasNetwork.predict:
        return network._dense_model()
    return None


def _head_names(output: Nest) -> list[str]:
    """Name the heads, which names their losses in the metrics."""
    tensors = nested.leaves(output)
    keys = sorted(map(str, output)) if isinstance(output, dict) else []
    if len(keys) == len(tensors) and all(map(str.isidentifier, keys)):
        return keys
    names = ["policy" if tensor.logits else "value" for tensor in tensors]
    unique = len(set(names)) == len(names)
    return names if unique else [f"output_{index}" for index in range(len(names))]


def _make_optimizer(optimizer: Any, learning_rate: float | None) -> Any:
    optimizers = import_keras().optimizers
    if isinstance(optimizer, optimizers.Optimizer):
        made = type(optimizer).from_config(optimizer.get_config())
    else:
        made = optimizer() if callable(optimizer) else _by_name(optimizers, "optimiser", optimizer)
    if learning_rate is not None:
        try:
            made.learning_rate = learning_rate
        except TypeError:
            raise PonderError("Set learning_rate to None: the optimiser has a schedule.") from None
    return made


def _make_loss(loss: Any, output: TensorSignature) -> Any:
    losses = import_keras().losses
    entropies = ("categorical_crossentropy", losses.categorical_crossentropy)
    if output.logits and loss in (None, losses.CategoricalCrossentropy, *entropies):
        return losses.CategoricalCrossentropy(from_logits=True)
    loss = loss() if isinstance(loss, type) else _by_name(losses, "loss", loss or "mse")
    if output.logits and getattr(loss, "from_logits", True) is False:
        raise PonderError(f"The policy's output is logits, so {loss.name} needs from_logits=True.")
    return loss


def _by_name(module: Any, kind: str, name: Any) -> Any:
    try:
        return module.get(name)
    except ValueError:
        known = [entry.lower() for entry in dir(module)]
        raise PonderError(
            f"Keras has no {kind} named {name!r}.{suggestion(str(name).lower(), known)}"
        ) from None
