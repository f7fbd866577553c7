"""MuZero's loss (Schrittwieser et al., 2020), and training its three networks on it."""

import contextlib
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ponder.data import nested
from ponder.data.nested import Nest
from ponder.errors import PonderError
from ponder.networks.base import require_shapes
from ponder.networks.encoding import Encoder
from ponder.networks.keras import training
from ponder.networks.keras.building import Statistics
from ponder.networks.keras.compiling import make_optimizer
from ponder.networks.keras.importing import import_keras
from ponder.networks.keras.network import Head, KerasNetwork
from ponder.networks.keras.saving import variables_of
from ponder.networks.world_models.latent import LatentNetwork, to_unit_range


class Unroll(NamedTuple):
    """A batch of n stretches of play, each K steps long."""

    observation: Nest  # [n, ...], at the first step.
    actions: Any  # [n, K, ...]
    targets: list[Any]  # For each head of the prediction network, [n, K + 1, ...].
    rewards: Any  # [n, K, 1], for each action.
    is_real: Any  # [n, K + 1], false past the episode's end.
    terminates: Any  # [n, 1], whether that end is a terminal state and not a time limit.
    importance: Any  # [n, 1], from prioritised replay.


def muzero_loss(model: Any, heads: Sequence[Head], reward: Head, batch: Unroll) -> dict[str, Any]:
    """Return the loss and its terms. Each term is a mean over the batch and the unrolled steps."""
    ops, flatten = import_keras().ops, import_keras().tree.flatten

    states = [to_unit_range(flatten(model.representation(batch.observation))[0], ops)]
    rewards = []
    for k in range(batch.actions.shape[1]):
        # Halving the gradient at each step keeps its total about the same for any K.
        state = (states[k] + ops.stop_gradient(states[k])) / 2
        next_state, predicted_reward = model.dynamics([state, batch.actions[:, k]])
        states.append(to_unit_range(next_state, ops))
        rewards.append(predicted_reward)
    predictions = [flatten(model.prediction([state])) for state in states] if heads else []
    outputs = [ops.stack(list(steps), axis=1) for steps in zip(*predictions, strict=True)]
    fits = list(zip(heads, batch.targets, outputs, strict=True))

    # A terminal state is absorbing, so later values and rewards are known. After a time limit
    # they are not, and past either end there is no search policy.
    real = batch.importance * batch.is_real
    known = batch.importance * ops.maximum(batch.is_real, batch.terminates)

    value_losses = {head: head.loss(z, v, known) for head, z, v in fits if not head.is_policy}
    policy_losses = {head: head.loss(pi, p, real) for head, pi, p in fits if head.is_policy}
    reward_loss = reward.loss(batch.rewards, ops.stack(rewards, axis=1), known[:, :-1])
    penalties = [ops.sum(ops.cast(penalty, "float32")) for penalty in model.losses]  # Such as L2.

    terms = value_losses | policy_losses | {reward: reward_loss}
    total = sum(penalties, sum(ops.multiply(loss, head.weight) for head, loss in terms.items()))
    return {f"{head.name}_loss": loss for head, loss in terms.items()} | {"loss": total}


class UnrolledNetwork:
    """Trains a `LatentNetwork`, and the agent's network if there is one, on `muzero_loss`."""

    def __init__(self, latent: LatentNetwork, prediction: KerasNetwork | None, n_steps: int):
        if not isinstance(latent, LatentNetwork) or not isinstance(prediction, KerasNetwork | None):
            raise PonderError(
                "MuZeroTrainer trains a LatentNetwork together with a KerasNetwork. For other "
                "networks, set Runner.model_trainer_class."
            )
        self._prediction, self._parts = prediction, [*latent._parts, *filter(None, [prediction])]
        action = latent.network_signature.input["action"]
        self._encode_actions = Encoder(dataclasses.replace(action, shape=(n_steps, *action.shape)))
        self._models: list[Any] = []  # The parts' models that `_model` joins.

    def train(self, batches: Iterable[Unroll]) -> dict[str, float]:
        """Take one step on each batch, and return the mean losses."""
        with contextlib.ExitStack() as changes:
            for part in self._parts:
                changes.enter_context(part._changing())
            model = self._current_model()
            if self._statistics.refresh(model):
                self._take_steps = training.fastest_for(model)
            if losses := training.mean_losses(batches, self._step_for, self._take_steps):
                model.optimizer.finalize_variable_values(model.trainable_weights)
        return losses

    def optimizer_state(self) -> list[np.ndarray]:
        """Return all that it has of its own: the parts save the weights."""
        return [variable.numpy() for variable in self._own_variables()]

    def set_optimizer_state(self, arrays: list[np.ndarray]) -> None:
        """Take over what `optimizer_state` returned."""
        require_shapes(arrays, variables := self._own_variables(), "The optimiser's arrays")
        for variable, array in zip(variables, arrays, strict=True):
            variable.assign(array)

    def _own_variables(self) -> list[Any]:
        model = self._current_model()
        return variables_of(model)[len(model.weights) :]

    def _step_for(self, batch: Unroll) -> training.Step:
        representation, dynamics, *_ = self._parts
        encoded = batch._replace(
            observation=representation._encode(batch.observation),
            actions=self._encode_actions(batch.actions)[0],
            targets=self._prediction._labels(batch.targets) if self._prediction else [],
            rewards=dynamics._labels([0, batch.rewards])[1],
        )
        return (nested.map_leaves(lambda array: np.asarray(array, np.float32), encoded),)

    def _current_model(self) -> Any:
        if (models := [part._current_model() for part in self._parts]) != self._models:
            heads, last = self._prediction._heads() if self._prediction else [], self._parts[-1]
            self._model = _joined(models, heads, self._parts[1]._heads()[1])
            self._model.compile(make_optimizer(last._optimizer, last._learning_rate))
            self._models, self._statistics = models, Statistics()
            self._take_steps = training.fastest_for(self._model)
        return self._model


def _joined(models: list[Any], heads: list[Head], reward: Head) -> Any:
    """Make one Keras model of the three, whose training step descends `muzero_loss`."""
    keras = import_keras()

    class MuZero(keras.Model):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__(autocast=False)  # Targets keep their precision.
            # Checkpoints hold the optimiser's state in this order.
            self.representation, self.dynamics, self.prediction = [*models, None][:3]
            self.means = [keras.metrics.Mean(f"{head.name}_loss") for head in (*heads, reward)]
            self.built = True

        def call(self, batch: Unroll, training: bool = False) -> dict[str, Any]:
            return muzero_loss(self, heads, reward, batch)

        def compute_loss(self, x: Any, y: Any, y_pred: Any, *_: Any, **__: Any) -> Any:
            for mean in self.means:
                mean.update_state(y_pred[mean.name])
            return y_pred["loss"]

    return MuZero()
