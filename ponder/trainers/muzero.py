"""Training a latent model and the agent's network together, unrolled through time."""

from collections.abc import Callable
from typing import Any

import gin
import numpy as np

from ponder.data import Episode, LatentSignature, TensorSignature, nested
from ponder.data.nested import Nest
from ponder.data.signatures import VALUE
from ponder.errors import PonderError, require_callable, require_count, require_range
from ponder.networks.base import IndependentBatches
from ponder.networks.world_models.unrolled import Unroll, UnrolledNetwork
from ponder.streams import derive_seeds
from ponder.trainers.base import Trainer
from ponder.trainers.reanalysis import MAX_ROOTS, Reanalyser
from ponder.trainers.replay import Replay, UniformReplay, make_replay
from ponder.trainers.td import n_step_rows, n_step_signature


@gin.configurable
class MuZeroTrainer(Trainer):
    """Unrolls the model along real actions, and fits every step's reward and network outputs.

    A value is fitted to `n_steps` rewards plus a later value, from the networks as they were
    when the epoch began. Logits and qualities are fitted to the search's. After a terminal
    state, rewards and values are 0 whatever the action. The loss is `muzero_loss`.

    Args:
        n_unrolled: How many steps the model is unrolled.
        n_reanalysed: How many stored states each epoch searches again, to refresh their targets.
    """

    network_signature: Any

    def __init__(
        self,
        network_signature: LatentSignature,
        n_unrolled: int = 5,
        n_steps: int = 10,
        discount: float = 0.99,
        n_reanalysed: int = 0,
        batch_size: int = 128,
        n_steps_per_epoch: int = 100,
        replay_class: Callable[[Nest], Replay] = UniformReplay,
        seed: int | None = None,
    ) -> None:
        if not isinstance(network_signature, LatentSignature):
            raise PonderError("MuZeroTrainer trains the network of LatentModel, and no other.")
        self.network_signature = network_signature
        require_count("n_unrolled", n_unrolled)
        require_count("n_steps", n_steps)
        require_range("discount", discount, 0, 1)
        require_count("n_reanalysed", n_reanalysed, minimum=0)
        require_count("batch_size", batch_size)
        require_count("n_steps_per_epoch", n_steps_per_epoch)
        require_callable("replay_class", replay_class)
        self._n_unrolled, self._horizon, self._discount = n_unrolled, n_steps, discount
        self._n_reanalysed, self._replay_class = n_reanalysed, replay_class
        self._batch_size, self._n_steps = batch_size, n_steps_per_epoch
        self._given_seed = seed

    def join(self, agent: Any, network: Any, model_network: Any) -> None:
        """Take on the agent's network too, which is None if it has none. Call this first."""
        signature = self.network_signature
        self._networks = network, model_network
        self._unrolled = UnrolledNetwork(model_network, network, self._n_unrolled)
        self._target_networks: list[Any] = []
        heads = nested.leaves(network.network_signature.output) if network else []
        # For each output, the entry of agent_info that is its target, or None for a value.
        self._sources = [
            "action_histogram" if head.logits else None if head == VALUE else "qualities"
            for head in heads
        ]
        searched = {key: head for key, head in zip(self._sources, heads, strict=True) if key}
        row: dict[str, Any] = n_step_signature(signature.input["observation"]) | {
            "action": signature.actions.signature,
            "reward": VALUE,
            "terminates": TensorSignature((), bool),
            "info": searched | {"action_mask": TensorSignature((signature.actions.n,), bool)},
        }
        self._info_keys = list(row["info"])
        self.replay = make_replay(self._replay_class, row)
        if self.replay.is_prioritized and None not in self._sources:
            raise PonderError("Priorities are errors in a value, and this agent predicts none.")
        reanalyses = self._n_reanalysed and searched
        self._reanalyser = Reanalyser(agent, signature, *self._networks) if reanalyses else None
        self._rng = np.random.default_rng()
        if self._given_seed is not None:
            self.reseed(self._given_seed)

    def reseed(self, seed: int) -> None:
        own, for_replay = derive_seeds(seed, n=2)
        self._rng = np.random.default_rng(own)
        self.replay.reseed(for_replay)

    def add_episode(self, episode: Episode) -> None:
        steps, actions = episode.transition_batch, self.network_signature.actions
        n = len(steps.reward)
        info = {"action_mask": np.ones((n, actions.n), bool)} | steps.agent_info
        if missing := set(self._info_keys) - info.keys():
            raise PonderError(f"MuZeroTrainer needs {sorted(missing)} in agent_info.")
        rows = n_step_rows(episode, self._horizon, self._discount) | {
            "action": actions.for_network(np.array([actions.encode(a) for a in steps.action])),
            "reward": steps.reward[:, None],
            "terminates": np.full(n, not episode.truncated),
            "info": {key: info[key] for key in self._info_keys},
        }
        self.replay.add(rows, episode)

    def train_epoch(self, network: Any) -> dict[str, float]:
        if self._reanalyser:
            for start in range(0, self._n_reanalysed, MAX_ROOTS):
                self._reanalyse(self._reanalyser, min(MAX_ROOTS, self._n_reanalysed - start))
        if None in self._sources:
            self._target_networks = self._target_networks or [n.clone() for n in self._networks]
            for target, live in zip(self._target_networks, self._networks, strict=True):
                target.params = live.params
        return self._unrolled.train(IndependentBatches(self._batch() for _ in range(self._n_steps)))

    def get_state(self) -> dict[str, Any]:
        return {
            "replay": self.replay.get_state(),
            "rng": self._rng.bit_generator.state,
            "optimizer": self._unrolled.fitter.get_state(),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.replay.set_state(state["replay"])
        self._rng.bit_generator.state = state["rng"]
        self._unrolled.fitter.set_state(state["optimizer"])

    def _reanalyse(self, reanalyser: Reanalyser, n: int) -> None:
        ids = self.replay.draw(n)
        rows, seeds = self.replay.take(ids), self._rng.integers(2**63, size=n)
        masks = rows["info"]["action_mask"]
        fresh = reanalyser.search(rows["observation"], masks, seeds)
        self.replay.overwrite(ids, rows | {"info": {key: fresh[key] for key in self._info_keys}})

    def _batch(self) -> Unroll:
        """Draw stretches of play, with the targets of each step. Past an end, those are 0."""
        ids = self.replay.draw(self._batch_size)
        rows, is_real = self.replay.sequences(ids, self._n_unrolled + 1)
        first, actions = nested.take(rows["observation"], np.s_[:, 0]), rows["action"]
        actions[~is_real] = self._random_actions(int((~is_real).sum()))
        importance = self.replay.weights(ids)[:, None]
        targets = []
        for source in self._sources:
            if source is None:
                later = self._values(nested.map_leaves(_merge_axes, rows["later"]))
                target = rows["rewards"] + rows["weight"] * later.reshape(*is_real.shape, 1)
                if self.replay.is_prioritized:
                    self.replay.set_errors(ids, target[:, 0, 0] - self._values(first))
            else:
                target = rows["info"][source]
            targets.append(target * is_real[:, :, None])
        rewards, terminates = (
            (rows["reward"] * is_real[:, :, None])[:, :-1],
            rows["terminates"][:, :1],
        )
        return Unroll(first, actions[:, :-1], targets, rewards, is_real, terminates, importance)

    def _values(self, observations: Nest) -> np.ndarray:
        prediction, model = self._target_networks
        n = nested.batch_size(observations)
        latents = model.predict(self.network_signature.request(n, observation=observations))
        heads = nested.leaves(prediction.predict(latents["latent"]))
        return heads[self._sources.index(None)][:, 0]

    def _random_actions(self, n: int) -> np.ndarray:
        actions = self.network_signature.actions
        if actions.is_continuous:
            return self._rng.uniform(-1, 1, (n, actions.size))
        return self._rng.integers(actions.n, size=n)


def _merge_axes(batch: np.ndarray) -> np.ndarray:
    return batch.reshape(-1, *batch.shape[2:])
