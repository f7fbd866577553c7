"""What planners step: a cloned Python env, or compiled dynamics."""

from ponder.models.base import Model, Positions, Rollouts
from ponder.models.cloned import ClonedModel
from ponder.models.compiled import CompiledModel

__all__ = ["ClonedModel", "CompiledModel", "Model", "Positions", "Rollouts"]
