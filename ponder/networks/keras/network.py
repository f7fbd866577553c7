"""A network that trains in Keras, and predicts without it where it can."""

import contextlib
import copy
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import gin
import numpy as np

from ponder.data import NetworkSignature, TensorSignature, nested
from ponder.data.nested import Nest
from ponder.errors import PonderError, PonderWarning, require_callable, require_range
from ponder.networks.base import (
    Batch,
    IndependentBatches,
    PathLike,
    TrainableNetwork,
    load_arrays,
    require_shapes,
    save_arrays,
)
from ponder.networks.encoding import Encoder, encoded_signature
from ponder.networks.inference.dense import DenseLayout, DenseModel
from ponder.networks.inference.predictor import Inference
from ponder.networks.keras import building
from ponder.networks.keras.architectures import mlp
from ponder.networks.keras.compiling import make_loss, make_optimizer
from ponder.networks.keras.importing import has_gpu, seeded_layers
from ponder.networks.keras.training import Step, TakeSteps, fastest_for, one_by_one, runs_of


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
        optimizer: A Keras name, or an optimiser whose settings are copied. With `use_ema`,
            each call of `train` ends on the averaged weights, as Keras's `fit` does.
        learning_rate: Overrides the optimiser's own.
        loss: A Keras loss or its name, or one for each output. By default,
            cross-entropy for logits and squared error for the rest.
        loss_weights: One for each output.
        seed: For the initial weights and for layers such as dropout.
    """

    __module__ = "ponder.networks.keras_network"  # Its released name.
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
        self._names = building.head_names(network_signature.output)
        self._losses = self._for_each_output("loss", loss)
        self._loss_weights = self._for_each_output("loss_weights", loss_weights)
        self._encode = Encoder(network_signature.input)
        self._model: Any = None
        self._take_steps: TakeSteps | None = None
        self._handed_out = False
        self._is_held = False  # Whether code outside this network can change the model.
        self._is_clone = False
        self._inference = Inference(network_signature.input)
        self._statistics = building.Statistics()
        # Params that were set and that the Keras model has not yet been given.
        self._pending: list[np.ndarray] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_take_steps": None}  # A copy's would train this one's model.

    @property
    def model(self) -> Any:
        """The compiled Keras model, from a list of encoded inputs to a list of outputs."""
        self._handed_out = self._is_held = True
        return self._current_model()

    @property
    def params(self) -> Weights:
        """A copy of the weights, as a list of arrays."""
        layout = self._exported().layout
        return Weights(map(np.array, self._weights()), layout)

    @params.setter
    def params(self, params: Sequence[np.ndarray]) -> None:
        arrays = [np.array(array) for array in params]
        layout = getattr(params, "layout", None)
        if self._model is None and layout is not None and self._fits(layout):
            self._inference.layout = layout  # The network that exported it has checked it.
        else:
            if self._model is None:
                self._build()
            require_shapes(arrays, self._model.weights, "The params")
        self._pending = arrays
        # A target network gets bare arrays at every step, which is too often to ask Keras.
        is_disputed = isinstance(params, Weights) and layout != self._inference.layout
        self._inference.note_change(recheck=is_disputed)
        if self._is_held:
            self._current_model()

    def reseed(self, seed: int) -> None:
        if self._seed is None:
            self._seed = seed

    def clone(self) -> "KerasNetwork":
        twin = copy.copy(self)
        twin._model, twin._inference = None, Inference(self.network_signature.input)
        twin._handed_out, twin._is_held, twin._is_clone = False, False, True
        twin.params = self.params
        return twin

    def predict(self, inputs: Nest) -> Nest:
        dense, encoded = self._dense_model(), self._encode(inputs)
        if dense:
            outputs = dense.predict(encoded)
        else:
            outputs = self._inference.predict_in_keras(self._current_model(), encoded)
        return nested.rebuild(self.network_signature.output, outputs)

    def train(self, batches: Iterable[Batch]) -> dict[str, float]:
        history: list[dict[str, float]] = []
        steps = map(self._step_for, batches)
        may_look_ahead = isinstance(batches, Sequence | IndependentBatches)
        for run in runs_of(steps) if may_look_ahead else ([step] for step in steps):
            # Predictions between steps are too frequent to check, and the last step's are checked.
            with self._changing(recheck=False) as model:
                self._refresh_statistics()
                self._take_steps = self._take_steps or fastest_for(model)
                # Whoever holds the model may have compiled it again.
                history += (one_by_one(model) if self._handed_out else self._take_steps)(run)
            for losses in history[-len(run) :]:
                if not math.isfinite(losses["loss"]):
                    raise PonderError(
                        f"The network's training loss is {losses['loss']}. Look for NaN in "
                        "the targets and observations, or lower the learning rate."
                    )
        if not history:
            return {}
        with self._changing() as model:
            model.optimizer.finalize_variable_values(model.trainable_weights)
        return {name: float(np.mean([step[name] for step in history])) for name in history[0]}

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
            self._refresh_statistics()

    def _step_for(self, batch: Batch) -> Step:
        inputs, targets, *weighing = batch
        labels = self._labels(nested.leaves_like(self.network_signature.output, targets))
        weights = [np.asarray(part, np.float32) for part in nested.leaves(weighing)]
        if len(weights) not in (0, 1, len(labels)):
            raise PonderError(
                f"A batch has {len(weights)} arrays of row weights. Give one for all of the "
                f"{len(labels)} outputs, or one for each."
            )
        if len(weights) == 1:
            weights *= len(labels)
        return self._encode(inputs), labels, weights or None

    def _labels(self, targets: list[Any]) -> list[np.ndarray]:
        """Turn each output's targets into what its loss takes."""
        return [np.asarray(target, np.float32) for target in targets]

    @contextlib.contextmanager
    def _changing(self, recheck: bool = True) -> Iterator[Any]:
        """Give the Keras model to code that changes its weights."""
        try:
            yield self._current_model()
        finally:
            self._inference.note_change(recheck=recheck)

    def _current_model(self) -> Any:
        if self._model is None:
            self._build()
        if self._pending is not None:
            pending, self._pending = self._pending, None
            require_shapes(pending, self._model.weights, "The params")
            self._model.set_weights(pending)
            self._refresh_statistics()
        elif self._is_held:
            self._refresh_statistics()
        return self._model

    def _refresh_statistics(self) -> None:
        if self._statistics.refresh(self._model):
            self._take_steps = None

    def _fits(self, layout: DenseLayout) -> bool:
        inputs = nested.leaves(encoded_signature(self.network_signature.input))
        given, made = (tuple(tensor.shape for tensor in side) for side in (inputs, self._outputs))
        return layout.input_shapes in (None, given) and layout.output_shapes == made

    def _weights(self) -> list[np.ndarray]:
        return self._model.get_weights() if self._pending is None else self._pending

    def _exported(self) -> Inference:
        """Bring the way of predicting up to date. Params with a layout need no model for that."""
        if self._model is None and self._inference.layout is None:
            self._build()
        if self._model is not None:
            self._inference.export(self._model, self._weights, self._is_held)
        return self._inference

    def _dense_model(self) -> DenseModel | None:
        return self._exported().dense_model(self._weights)

    def _variables(self) -> list[Any]:
        """The weights, the random states of layers such as dropout, and the optimiser's."""
        model = self._current_model()
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        skipped = set(map(id, [*model.weights, *model.metrics_variables]))
        seeds = [variable for variable in model.variables if id(variable) not in skipped]
        return [*model.weights, *seeds, *model.optimizer.variables]

    def _build(self) -> None:
        given = self.network_signature
        signature = NetworkSignature(
            encoded_signature(given.input), nested.rebuild(given.output, self._outputs)
        )
        with seeded_layers(int(np.random.default_rng(self._seed).integers(2**31))):
            inner = self._call_model_fn(signature)
            model = building.wrap(inner, signature, self._names)
        model.compile(
            make_optimizer(self._optimizer, self._learning_rate),
            list(map(make_loss, self._losses, self._outputs)),
            [1.0 if weight is None else weight for weight in self._loss_weights],
        )
        if unused := building.unused_settings(inner, model.optimizer):
            message = f"KerasNetwork uses the model of model_fn without {', or '.join(unused)}."
            warnings.warn(message, PonderWarning, stacklevel=1)
        self._model, self._statistics = model, building.Statistics()
        held = building.weights_held_by(self._model_fn)
        self._is_held |= not held.isdisjoint(map(id, model.weights))
        self._inference.has_gpu = has_gpu()
        self._inference.note_change(recheck=True)

    def _call_model_fn(self, signature: NetworkSignature) -> Any:
        originals = building.weights_held_by(self._model_fn) if self._is_clone else set()
        try:
            inner = self._model_fn(signature)
        except ValueError as error:
            if "Could not interpret" not in str(error):  # A misspelt Keras name.
                raise
            raise PonderError(str(error)) from None
        is_shared = originals and not originals.isdisjoint(map(id, inner.weights))
        return building.separate_copy(inner) if is_shared else inner

    def _for_each_output(self, name: str, given: Any) -> list[Any]:
        if isinstance(given, dict):
            output = self.network_signature.output
            names = building.keys_of(output) if isinstance(output, dict) else self._names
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


def why_not_dense(network: Any) -> str | None:
    """Say in a sentence why `dense_model_of` gives None, or return None if it gives a model."""
    if getattr(network.predict, "__func__", None) is KerasNetwork.predict:
        return network._exported().reason
    return f"{type(network).__name__} has a predict method of its own."
