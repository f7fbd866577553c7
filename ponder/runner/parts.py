"""A run's networks, the agent's and a learned model's, with their trainers."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ponder.data import DynamicsSignature, Episode, LatentSignature
from ponder.errors import PonderError, require_methods
from ponder.networks import EnsembleNetwork, LatentNetwork
from ponder.trainers import DynamicsTrainer, MuZeroTrainer

# What a built-in model is given unless the config says otherwise: its network and its trainer.
_FOR_MODELS: dict[type, tuple[Any, Any]] = {
    DynamicsSignature: (EnsembleNetwork, DynamicsTrainer),
    LatentSignature: (LatentNetwork, MuZeroTrainer),
}


class Learner:
    """One network and its trainer. With no signature it has neither.

    Args:
        prefix: Begins the name of its file in a checkpoint, and of its trainer's entry.
    """

    def __init__(
        self, prefix: str, signature: Any, network_class: Any, trainer_class: Any, seed: int
    ) -> None:
        self._prefix = prefix
        self._file, self._entry = f"{prefix}network.npz", f"{prefix}trainer"
        self._signature, self._trainer_class = signature, trainer_class
        self.network_fn = network_class and functools.partial(network_class, signature)
        self.network = None if signature is None else self.network_fn()
        self.trainer: Any = None
        if signature is not None:
            require_methods(f"{prefix}network_class", self.network, "predict")
        if hasattr(self.network, "reseed"):
            self.network.reseed(seed)  # type: ignore[union-attr]

    @classmethod
    def of_model(
        cls, signature: Any, network_class: Any, trainer_class: Any, seed: int
    ) -> "Learner":
        """Make the learner of a model's network."""
        usual_network, usual_trainer = _FOR_MODELS.get(type(signature), (None, None))
        if signature is not None and not (network_class or usual_network):
            raise PonderError("The agent's model is its own, so set Runner.model_network_class.")
        return cls(
            "model_",
            signature,
            network_class or usual_network,
            trainer_class or usual_trainer,
            seed,
        )

    @property
    def params(self) -> Any:
        """The network's params, or None."""
        return getattr(self.network, "params", None)

    def shared_network_fn(self) -> Callable[[], Any]:
        """Return a factory that gives the very network being trained."""
        return self.network_fn if self.network is None else lambda: self.network

    def make_trainer(self) -> None:
        """Give it a trainer, if it has a network and a class for one."""
        if self.network is not None and self._trainer_class is not None:
            self.trainer = self._trainer_class(self._signature)
            name = f"{self._prefix}trainer_class"
            require_methods(name, self.trainer, "add_episode", "train_epoch")

    def seed_trainer(self, seed: int) -> None:
        """Seed the trainer from the run. A built-in trainer or replay keeps a seed of its own."""
        if hasattr(self.trainer, "reseed"):
            self.trainer.reseed(seed)
            for part in (self.trainer, getattr(self.trainer, "replay", None)):
                if (own := getattr(part, "_given_seed", None)) is not None:
                    part.reseed(own)  # type: ignore[union-attr]

    def learn(self, episodes: Sequence[Episode], train: bool) -> dict[str, float]:
        """Take in an epoch's episodes, and return the metrics of any training."""
        if self.trainer is None:
            return {}
        for episode in episodes:
            self.trainer.add_episode(episode)
        metrics = self.trainer.train_epoch(self.network) if train else None
        return {name: float(value) for name, value in (metrics or {}).items()}

    def files(self) -> dict[str, Any]:
        """Return the network by the name of its file in a checkpoint."""
        return {} if self.network is None else {self._file: self.network}

    def state(self) -> dict[str, Any]:
        """Return the trainer's entry in a checkpoint's state."""
        has_state = hasattr(self.trainer, "get_state")
        return {self._entry: self.trainer.get_state()} if has_state else {}

    def restore(self, checkpoint: Path, state: dict[str, Any]) -> None:
        """Load the network, and the trainer if `state` has its entry."""
        if self.network is not None:
            self.network.restore(checkpoint / self._file)
        if self._entry in state:
            self.trainer.set_state(state[self._entry])
