"""Reading gin configs: finding them, checking them, and keeping them apart."""

from ponder.config.files import shipped_configs
from ponder.config.loading import Config

__all__ = ["Config", "shipped_configs"]
