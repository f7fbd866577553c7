"""MuZero's loss (Schrittwieser et al., 2020), and training its three networks on it."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ponder.data import nested
from ponder.data.nested import Nest
from ponder.errors import PonderError
from ponder.networks.encoding import Encoder
from ponder.networks.fitting import JointFitter, LossHead, Step
from ponder.networks.framework import FrameworkNetwork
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


def muzero_loss(
    ops: Any, heads: Sequence[LossHead], reward: LossHead, models: list[Any], batch: Unroll
) -> dict[str, Any]:
    """Return the loss and its terms. Each term is a mean over the batch and the unrolled steps."""
    representation, dynamics, prediction = models[0], models[1], models[-1]

    states = [to_unit_range(representation(batch.observation)[0], ops)]
    rewards = []
    for k in range(batch.actions.shape[1]):
        # Halving the gradient at each step keeps its total about the same for any K.
        state = (states[k] + ops.stop_gradient(states[k])) / 2
        next_state, predicted_reward = dynamics([state, batch.actions[:, k]])
        states.append(to_unit_range(next_state, ops))
        rewards.append(predicted_reward)
    predictions = [prediction([state]) for state in states] if heads else []
    outputs = [ops.stack(list(steps), axis=1) for steps in zip(*predictions, strict=True)]
    fits = list(zip(heads, batch.targets, outputs, strict=True))

    # A terminal state is absorbing, so later values and rewards are known. After a time limit
    # they are not, and past either end there is no search policy.
    real = batch.importance * batch.is_real
    known = batch.importance * ops.maximum(batch.is_real, batch.terminates)

    value_losses = {head: head.loss(z, v, known) for head, z, v in fits if not head.is_policy}
    policy_losses = {head: head.loss(pi, p, real) for head, pi, p in fits if head.is_policy}
    reward_loss = reward.loss(batch.rewards, ops.stack(rewards, axis=1), known[:, :-1])

    terms = value_losses | policy_losses | {reward: reward_loss}
    total = sum(ops.multiply(loss, head.weight) for head, loss in terms.items())
    return {f"{head.name}_loss": loss for head, loss in terms.items()} | {"loss": total}


class UnrolledNetwork:
    """Trains a `LatentNetwork`, and the agent's network if there is one, on `muzero_loss`."""

    def __init__(self, latent: LatentNetwork, prediction: FrameworkNetwork | None, n_steps: int):
        if not (
            isinstance(latent, LatentNetwork) and isinstance(prediction, FrameworkNetwork | None)
        ):
            raise PonderError(
                "MuZeroTrainer trains a LatentNetwork together with a KerasNetwork or a "
                "TorchNetwork. For other networks, set Runner.model_trainer_class."
            )
        self._prediction, self._parts = prediction, [*latent._parts, *filter(None, [prediction])]
        if (framework := self._parts[-1]._framework) != self._parts[0]._framework:
            raise PonderError(
                "MuZero's networks are trained as one, so they need one framework. Give "
                f"LatentNetwork framework={framework!r}."
            )
        action = latent.network_signature.input["action"]
        self._encode_actions = Encoder(dataclasses.replace(action, shape=(n_steps, *action.shape)))

    @functools.cached_property
    def fitter(self) -> JointFitter:
        """Holds the optimiser."""
        dynamics = self._parts[1]
        heads, reward = self._prediction._heads() if self._prediction else [], dynamics._heads()[1]
        loss = functools.partial(muzero_loss, dynamics._ops(), heads, reward)
        return dynamics._joint_fitter(
            self._parts, loss, [f"{h.name}_loss" for h in (*heads, reward)]
        )

    def train(self, batches: Iterable[Unroll]) -> dict[str, float]:
        """Take one step on each batch, and return the mean losses."""
        with contextlib.ExitStack() as changes:
            for part in self._parts:
                changes.enter_context(part._changing())
            return self.fitter.fit(batches, self._step_for)

    def _step_for(self, batch: Unroll) -> Step:
        representation, dynamics, *_ = self._parts
        encoded = batch._replace(
            observation=representation._encode(batch.observation),
            actions=self._encode_actions(batch.actions)[0],
            targets=self._prediction._labels(batch.targets) if self._prediction else [],
            rewards=dynamics._labels([0, batch.rewards])[1],
        )
        return (nested.map_leaves(lambda array: np.asarray(array, np.float32), encoded),)
