"""The Keras classes that a config can name, found without the seconds that its import takes."""

import functools
import importlib.util
import re
from pathlib import Path

_MODULES = ("optimizers", "optimizers.schedules", "losses")


@functools.cache
def keras_selectors() -> frozenset[str]:
    """List the full name of each class that Keras's optimiser and loss modules export."""
    spec = importlib.util.find_spec("keras")
    if spec is None or spec.origin is None:
        return frozenset()
    package = Path(spec.origin).parent
    return frozenset(
        f"keras.{module}.{name}"
        for module in _MODULES
        for root in (package, package / "api")  # Before Keras 3.10, they were under api.
        if (file := root.joinpath(*module.split("."), "__init__.py")).is_file()
        for name in re.findall(r"(?:import|as) ([A-Z]\w*)", file.read_text(encoding="utf-8"))
    )


def is_keras_name(name: str) -> bool:
    """Tell whether a name, with any part of its module, is one of them."""
    return any(f".{selector}".endswith(f".{name}") for selector in keras_selectors())
