"""MuZero's three networks joined into one, so that they can be trained through time."""

import contextlib
import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from ponder.data import NetworkSignature, TensorSignature, nested
from ponder.errors import PonderError
from ponder.networks.base import Batch
from ponder.networks.keras.architectures import model_of
from ponder.networks.keras.importing import import_keras
from ponder.networks.keras.network import KerasNetwork
from ponder.networks.world_models.latent import LatentNetwork, to_unit_range


class UnrolledNetwork(KerasNetwork):
    """Shares the weights of a `LatentNetwork` and of the agent's network, if there is one.

    Its input is an observation and `n_steps` actions. Its outputs are the agent network's
    heads, each [n_steps + 1, ...], and then the reward, [n_steps, 1].
    """

    def __init__(
        self, latent: LatentNetwork, prediction: KerasNetwork | None, n_steps: int
    ) -> None:
        if not isinstance(latent, LatentNetwork) or not isinstance(prediction, KerasNetwork | None):
            raise PonderError(
                "MuZeroTrainer trains a LatentNetwork together with a KerasNetwork. For other "
                "networks, set Runner.model_trainer_class."
            )
        self._latent, self._prediction, self._n_steps = latent, prediction, n_steps
        self._parts = [*latent._parts, *filter(None, [prediction])]
        inputs = latent.network_signature.input
        heads = [_repeated(head, n_steps + 1) for head in prediction._outputs] if prediction else []
        heads.append(_repeated(self._parts[1]._outputs[1], n_steps))
        super().__init__(
            NetworkSignature((inputs["observation"], _repeated(inputs["action"], n_steps)), heads),
            self._unroll,
            self._parts[-1]._optimizer,
            self._parts[-1]._learning_rate,
            loss=[*(prediction._losses if prediction else ()), None],
            loss_weights=[*(prediction._loss_weights if prediction else ()), None],
            seed=0,
        )
        self._names = [*(prediction._names if prediction else ()), "reward"]

    def train(self, batches: Iterable[Batch]) -> dict[str, float]:
        with contextlib.ExitStack() as changes:
            for part in self._parts:
                changes.enter_context(part._changing())
            return super().train(batches)

    def optimizer_state(self) -> list[np.ndarray]:
        """Return all that it has of its own: the parts save the weights."""
        return self._get_state()[len(self._current_model().weights) :]

    def set_optimizer_state(self, arrays: list[np.ndarray]) -> None:
        """Take over what `optimizer_state` returned."""
        weights = self._current_model().get_weights()
        self._set_state([*weights, *arrays], "The optimiser's arrays")

    def _labels(self, targets: list[Any]) -> list[np.ndarray]:
        *heads, rewards = targets
        _, rewards = self._parts[1]._labels([0, rewards])
        return [*(self._prediction._labels(heads) if self._prediction else ()), rewards]

    def _unroll(self, signature: NetworkSignature) -> Any:
        keras = import_keras()
        inputs = nested.map_leaves(lambda tensor: keras.Input(tensor.shape), signature.input)
        *observation, actions = nested.leaves(inputs)
        represent, advance, *predict = (part._current_model() for part in self._parts)
        flatten = keras.tree.flatten
        latents = [to_unit_range(flatten(represent(observation))[0], keras.ops)]
        rewards = []
        for step in range(self._n_steps):
            # Halving the gradient at each step keeps its total the same for any n_steps.
            source = (latents[-1] + keras.ops.stop_gradient(latents[-1])) / 2
            latent, reward = advance([source, actions[:, step]])
            latents.append(to_unit_range(latent, keras.ops))
            rewards.append(reward)
        predictions = [flatten(model([latent])) for model in predict for latent in latents]
        heads = [*zip(*predictions, strict=True), rewards]
        return model_of(inputs, [keras.ops.stack(list(head), axis=1) for head in heads])


def _repeated(tensor: TensorSignature, n: int) -> TensorSignature:
    return dataclasses.replace(tensor, shape=(n, *tensor.shape))
