"""Networks. Keras is imported only when a Keras model is first needed."""

from ponder.networks.architectures import convnet, mlp
from ponder.networks.base import DummyNetwork, Network, TrainableNetwork
from ponder.networks.categorical import CategoricalNetwork
from ponder.networks.ensemble import EnsembleNetwork
from ponder.networks.keras_network import KerasNetwork
from ponder.networks.latent import LatentNetwork

__all__ = [
    "CategoricalNetwork",
    "DummyNetwork",
    "EnsembleNetwork",
    "KerasNetwork",
    "LatentNetwork",
    "Network",
    "TrainableNetwork",
    "convnet",
    "mlp",
]
