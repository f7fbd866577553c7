"""Importing Keras, and building models from a seed."""

import contextlib
import functools
import random
from collections.abc import Iterator
from typing import Any

import gin

from ponder._workers.ownership import lasting_objects

_SEED_GENERATOR = "global_seed_generator"


@functools.cache
def import_keras() -> Any:
    """Import Keras, which takes seconds and half a gigabyte."""
    # Collecting among Keras's many objects would cost a short run over half a second.
    # The import also draws from Python's global generator.
    with lasting_objects(), _borrowed_random():
        import keras
    return keras


@functools.cache
def has_gpu() -> bool:
    """Tell whether Keras runs its models on a GPU."""
    devices = import_keras().distribution.list_devices()
    return any(name.startswith(("gpu", "cuda")) for name in devices)


@contextlib.contextmanager
def seeded_layers(seed: int) -> Iterator[None]:
    """Make the layers built inside follow from `seed`, whoever wrote them.

    Keras seeds them from Python's global generator and its own, so both are borrowed and put back.
    """
    import_keras()
    from keras.src.backend.common import global_state as state

    before = state.get_global_attribute(_SEED_GENERATOR)
    state.set_global_attribute(_SEED_GENERATOR, None)  # Keras makes another if it needs one.
    try:
        with _borrowed_random():
            random.seed(seed)
            yield
    finally:
        state.set_global_attribute(_SEED_GENERATOR, before)


@contextlib.contextmanager
def _borrowed_random() -> Iterator[None]:
    before = random.getstate()
    try:
        yield
    finally:
        random.setstate(before)


@functools.cache
def register_with_gin() -> None:
    """Let configs name Keras's optimisers, schedules and losses, as in `@Adam()`."""
    keras = import_keras()
    for path, module, base in (
        ("keras.optimizers", keras.optimizers, keras.Optimizer),
        ("keras.losses", keras.losses, keras.Loss),
        (
            "keras.optimizers.schedules",
            keras.optimizers.schedules,
            keras.optimizers.schedules.LearningRateSchedule,
        ),
    ):
        for name, value in vars(module).items():
            if isinstance(value, type) and issubclass(value, base):
                gin.external_configurable(value, name, path)
