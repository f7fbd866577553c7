"""Importing Keras quietly, and building models from a seed."""

import contextlib
import functools
import gc
import os
import random
from collections.abc import Iterator
from typing import Any

import gin


@functools.cache
def import_keras() -> Any:
    """Import Keras, which takes seconds and half a gigabyte."""
    # TensorFlow's start-up notices stop only if both are set.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    # Else the first process would take a whole GPU, from other workers and from search trees.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # The import makes many objects that last. Collecting among them would cost a short run
    # over half a second, so they are set aside for good.
    was_collecting = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        import keras

        gc.freeze()
    finally:
        if was_collecting:
            gc.enable()
    return keras


@functools.cache
def has_gpu() -> bool:
    """Tell whether Keras runs its models on a GPU."""
    devices = import_keras().distribution.list_devices()
    return any(name.startswith(("gpu", "cuda")) for name in devices)


@contextlib.contextmanager
def seeded_layers(seed: int) -> Iterator[None]:
    """Make the layers built inside follow from `seed`, whoever wrote them.

    Keras seeds them from Python's global generator, so that is borrowed and put back.
    """
    before = random.getstate()
    random.seed(seed)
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
