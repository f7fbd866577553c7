"""Networks. Keras is imported only when a Keras model is first needed."""

import sys

from ponder.networks.base import DummyNetwork, Network, TrainableNetwork
from ponder.networks.keras.architectures import convnet, mlp
from ponder.networks.keras.categorical import CategoricalNetwork
from ponder.networks.keras.network import KerasNetwork
from ponder.networks.world_models.ensemble import EnsembleNetwork
from ponder.networks.world_models.latent import LatentNetwork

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

# Gin selectors, pickles and the settings in run.json name modules as they were released.
for _released, _module in {
    "architectures": "keras.architectures",
    "categorical": "keras.categorical",
    "keras_network": "keras.network",
    "ensemble": "world_models.ensemble",
    "latent": "world_models.latent",
}.items():
    globals()[_released] = sys.modules[f"{__name__}.{_module}"]
    sys.modules[f"{__name__}.{_released}"] = globals()[_released]
