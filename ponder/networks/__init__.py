"""Networks. Keras is imported only when a Keras model is first needed."""

from ponder.networks.architectures import convnet, mlp
from ponder.networks.base import DummyNetwork, Network, TrainableNetwork
from ponder.networks.keras_network import KerasNetwork

__all__ = ["DummyNetwork", "KerasNetwork", "Network", "TrainableNetwork", "convnet", "mlp"]
