"""Writing a plot, a trace or a video."""

from pathlib import Path

from ponder.config.loading import Source
from ponder.runner.disk import write_atomically


def write_output(output: Source, content: bytes) -> None:
    """Write a file whole, or leave any earlier one as it was."""
    path = Path(output).resolve()  # A link keeps pointing to it.
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        write_atomically(path, content)
    finally:
        path.with_name(f"{path.name}.partial").unlink(missing_ok=True)
