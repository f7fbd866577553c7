"""A network that trains in Keras, and predicts without it where it can."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import gin
import numpy as np
import optree

from ponder.data import NetworkSignature, TensorSignature, nested
from ponder.data.nested import Nest
from ponder.errors import PonderError, PonderWarning, require_callable, require_range
from ponder.networks.base import Batch, PathLike, TrainableNetwork, require_shapes
from ponder.networks.encoding import Encoder, encoded_signature, keys_of
from ponder.networks.inference.dense import DenseLayout
from ponder.networks.inference.predictor import Predictor
from ponder.networks.keras import building, saving, training
from ponder.networks.keras.architectures import mlp
from ponder.networks.keras.compiling import make_loss, make_optimizer
from ponder.networks.keras.export import KerasModel
from ponder.networks.keras.first_release import with_sorted_keys
from ponder.networks.keras.importing import seeded_layers


class Weights(list[np.ndarray]):
    """A model's weights. A dense model's bring its layout, and so need no Keras."""

    by_position = False  # Whether they are for the first release's matching.

    def __init__(self, arrays: Iterable[Any], layout: DenseLayout | None = None) -> None:
        super().__init__(arrays)
        self.layout = layout


class Head(NamedTuple):
    """One output, and how it is fitted."""

    name: str
    loss: Any  # Maps targets, outputs and row weights to a mean.
    weight: float
    is_policy: bool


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
    _take_steps: training.TakeSteps | None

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
        self._is_clone = False
        # Whether inputs and outputs are matched as in the first release, and whether that matters.
        self._by_position = self._matchings_differ = False
        # Params that were set and that the Keras model has not yet been given.
        self._pending: list[np.ndarray] | None = None
        self._drop_model()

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
        layout = self._translated().layout
        params = Weights(map(np.array, self._weights()), layout)
        params.by_position = self._by_position
        return params

    @params.setter
    def params(self, params: Sequence[np.ndarray]) -> None:
        arrays = [np.array(array) for array in params]
        layout = getattr(params, "layout", None)
        with self._matching(getattr(params, "by_position", self._by_position)):
            if self._model is None and not (layout and self._adopt(layout)):
                self._build()
            if self._model is not None:
                require_shapes(arrays, self._model.weights, "The params")
        self._pending = arrays
        # A target network gets bare arrays at every step, which is too often to ask Keras.
        is_disputed = isinstance(params, Weights) and layout != self._predictor.layout
        self._predictor.note_change(recheck=is_disputed)
        if self._is_held:
            self._current_model()

    def reseed(self, seed: int) -> None:
        if self._seed is None:
            self._seed = seed

    def clone(self) -> "KerasNetwork":
        twin = copy.copy(self)
        twin._drop_model()
        twin._is_clone, twin.params = True, self.params
        return twin

    def predict(self, inputs: Nest) -> Nest:
        outputs = self._export().predict(self._encode(inputs), self._keras_model)
        return nested.rebuild(self.network_signature.output, outputs)

    def train(self, batches: Iterable[Batch]) -> dict[str, float]:
        if losses := training.mean_losses(batches, self._step_for, self._train_on):
            with self._changing() as model:
                model.optimizer.finalize_variable_values(model.trainable_weights)
        return losses

    def save(self, path: PathLike) -> None:
        saving.save_networks(path, [self])

    def restore(self, path: PathLike) -> None:
        saving.restore_networks(path, [self])

    def _export(self) -> Predictor:
        """Declare that the dense kernel may have the weights: see `ponder.networks.inference`."""
        self._translated().pack(self._weights)
        return self._predictor

    def _translated(self) -> Predictor:
        """Bring the layout up to date. Params that bring one need no model for that."""
        if self._model is None and self._predictor.layout is None:
            self._build()
        if self._model is not None and (self._predictor.is_due or self._is_held):
            self._predictor.translate(KerasModel(self._model), self._weights, self._is_held)
        return self._predictor

    def _adopt(self, layout: DenseLayout) -> bool:
        inputs = nested.leaves(encoded_signature(self.network_signature.input))
        given, made = (tuple(tensor.shape for tensor in side) for side in (inputs, self._outputs))
        fits = layout.input_shapes in ((), given) and layout.output_shapes == made
        return fits and self._predictor.adopt(layout)

    def _keras_model(self) -> KerasModel:
        return KerasModel(self._current_model())

    def _weights(self) -> list[np.ndarray]:
        return self._model.get_weights() if self._pending is None else self._pending

    def _train_on(self, steps: list[training.Step]) -> list[dict[str, float]]:
        # Predictions between steps are too frequent to check, and the last step's are checked.
        with self._changing(recheck=False) as model:
            self._refresh_statistics()
            self._take_steps = self._take_steps or training.fastest_for(model)
            # Whoever holds the model may have compiled it again.
            return (training.one_by_one(model) if self._handed_out else self._take_steps)(steps)

    def _step_for(self, batch: Batch) -> training.Step:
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
        return (self._encode(inputs), labels, weights)[: 3 if weights else 2]

    def _labels(self, targets: list[Any]) -> list[np.ndarray]:
        """Turn each output's targets into what its loss takes."""
        return [np.asarray(target, np.float32) for target in targets]

    @contextlib.contextmanager
    def _changing(self, recheck: bool = True) -> Iterator[Any]:
        """Give the Keras model to code that changes its weights."""
        try:
            yield self._current_model()
        finally:
            self._predictor.note_change(recheck=recheck)

    @contextlib.contextmanager
    def _matching(self, by_position: bool) -> Iterator[None]:
        """Take on the matching of weights that are about to be set, unless that then fails."""
        before = self._by_position
        self._match(by_position and (self._model is None or self._matchings_differ))
        try:
            yield
        except Exception:
            self._match(before)
            raise

    def _match(self, by_position: bool) -> None:
        if by_position != self._by_position:
            self._pending = self._pending if self._model is None else self._weights()
            self._by_position = by_position
            self._drop_model()

    def _drop_model(self) -> None:
        self._model: Any = None
        self._take_steps, self._handed_out = None, False
        self._is_held = False  # Whether code outside this network can change the model.
        self._predictor = Predictor(self.network_signature.input)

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

    def _heads(self) -> list[Head]:
        losses = map(make_loss, self._losses, self._outputs)
        weights = [1.0 if weight is None else weight for weight in self._loss_weights]
        policies = [tensor.logits for tensor in nested.leaves(self.network_signature.output)]
        return list(map(Head, self._names, losses, weights, policies))

    def _build(self) -> None:
        ordered = encoded_signature(self.network_signature.input)
        plain = with_sorted_keys(ordered)
        outputs = nested.rebuild(self.network_signature.output, self._outputs)
        signature = NetworkSignature(plain if self._by_position else ordered, outputs)
        with seeded_layers(int(np.random.default_rng(self._seed).integers(2**31))):
            inner = self._call_model_fn(signature)
            model, differ = building.wrap(inner, signature, self._names, self._by_position)
        self._matchings_differ = differ or optree.tree_paths(plain) != optree.tree_paths(ordered)
        self._by_position &= self._matchings_differ
        _, losses, weights, _ = map(list, zip(*self._heads(), strict=True))
        model.compile(make_optimizer(self._optimizer, self._learning_rate), losses, weights)
        if unused := building.unused_settings(inner, model.optimizer):
            message = f"KerasNetwork uses the model of model_fn without {', or '.join(unused)}."
            warnings.warn(message, PonderWarning, stacklevel=1)
        self._model, self._statistics = model, building.Statistics()
        held = building.weights_held_by(self._model_fn)
        self._is_held |= not held.isdisjoint(map(id, model.weights))
        self._predictor.note_change(recheck=True)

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
            names = keys_of(output) if isinstance(output, dict) else self._names
            if sorted(given) != sorted(names):
                raise PonderError(f"{name} has the keys {sorted(given)}, and the outputs {names}.")
            given = [given[key] for key in names]
        if not isinstance(given, tuple | list):
            return [given] * len(self._outputs)
        if len(given) != len(self._outputs):
            raise PonderError(f"{name} has {len(given)} entries for {len(self._outputs)} outputs.")
        return list(given)
