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
# Names a file that exists until the notice has been given. Worker processes inherit the name.
_TICKET = "PONDER_COMPILATION_TICKET"


@contextlib.contextmanager
def announcing_compilation() -> Iterator[None]:
    """Inside, the first process that has to compile says so on standard error."""
    if _TICKET in os.environ:
        yield
        return
    descriptor, os.environ[_TICKET] = tempfile.mkstemp(prefix="ponder-")
    os.close(descriptor)
    try:
        yield
    finally:
        Path(os.environ.pop(_TICKET)).unlink(missing_ok=True)


def note_compilation(notice: str = NOTICE) -> None:
    """Give the notice, if it is wanted and has not been given."""
    with contextlib.suppress(KeyError, FileNotFoundError):
        Path(os.environ[_TICKET]).unlink()
        print(notice, file=sys.stderr, flush=True)
