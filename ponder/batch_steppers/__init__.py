"""Batch steppers: they play many episodes at once, and serve the agents' requests."""

from ponder.batch_steppers.base import BatchStats, BatchStepper
from ponder.batch_steppers.local import LocalBatchStepper

__all__ = ["BatchStats", "BatchStepper", "LocalBatchStepper"]
