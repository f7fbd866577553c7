"""Importing PyTorch, and naming its classes for gin."""

import functools
from typing import Any

from ponder._workers.ownership import lasting_objects
from ponder.errors import import_extra


@functools.cache
def import_torch() -> Any:
    """Import PyTorch, or say how to install it."""
    with lasting_objects():
        return import_extra("torch", "torch")


def classes_for_gin() -> dict[str, type]:
    """List the optimisers, schedules, losses and activations, by their full names."""
    torch = import_torch()
    groups = (
        ("torch.optim", torch.optim, torch.optim.Optimizer),
        (
            "torch.optim.lr_scheduler",
            torch.optim.lr_scheduler,
            torch.optim.lr_scheduler.LRScheduler,
        ),
        ("torch.nn", torch.nn.modules.loss, torch.nn.Module),
        ("torch.nn", torch.nn.modules.activation, torch.nn.Module),
    )
    return {
        f"{path}.{name}": value
        for path, module, base in groups
        for name in module.__all__
        if name != "NLLLoss2d"  # It warns that it is deprecated as soon as gin wraps it.
        if isinstance(value := getattr(module, name), type) and issubclass(value, base)
    }
