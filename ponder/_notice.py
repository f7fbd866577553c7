"""Saying that the first compilation is under way, since it looks like a hang."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

NOTICE = (
    "Compiling for this env and agent. It takes up to half a minute, and later runs reuse the code."
)
# Names a file that exists until the notice has been given. Workers are told the name.
ticket: str | None = None


@contextlib.contextmanager
def announcing_compilation() -> Iterator[None]:
    """Inside, the first process that has to compile says so on standard error."""
    global ticket
    if ticket:
        yield
        return
    descriptor, path = tempfile.mkstemp(prefix="ponder-")
    os.close(descriptor)
    ticket = path
    try:
        yield
    finally:
        ticket = None
        Path(path).unlink(missing_ok=True)


def note_compilation(notice: str = NOTICE) -> None:
    """Give the notice, if it is wanted and has not been given."""
    if path := ticket:
        with contextlib.suppress(FileNotFoundError):
            Path(path).unlink()
            print(notice, file=sys.stderr, flush=True)
