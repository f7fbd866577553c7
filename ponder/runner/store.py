"""Holding a run folder so that a run that fails to start leaves it as it was."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from ponder.runner.disk import write_atomically
from ponder.runner.folder import RunFolder, new_run_path

# What a resumed run rewrites before its first epoch.
_REWRITTEN = ("config.gin", "run.json", "metrics.jsonl")


class Attempt:
    """What to undo in a folder, until the run has an epoch to show."""

    def __init__(self, folder: RunFolder) -> None:
        self.path = folder.path
        self._is_new, self._is_kept = not folder.holds_run(), False
        self._own_entries: list[Path] | None = None
        files = [] if self._is_new else [self.path / name for name in _REWRITTEN]
        self._contents = {file: file.read_bytes() if file.exists() else None for file in files}

    def note_files(self) -> None:
        """Mark the end of setting up. What appears later may be someone else's."""
        self._own_entries = list(self.path.iterdir())

    def keep(self) -> None:
        """Undo nothing from here on."""
        self._is_kept, self._contents = True, {}

    def undo(self) -> None:
        """Put back a resumed run's files, or delete a new run's."""
        for file, content in self._contents.items():
            if content is None:
                file.unlink(missing_ok=True)
            elif not file.exists() or file.read_bytes() != content:
                write_atomically(file, content)
        if self._is_new and not self._is_kept:
            for entry in self._own_entries or list(self.path.iterdir()):
                if entry.is_dir() and not entry.is_symlink():
                    shutil.rmtree(entry)
                elif entry.name != ".lock":
                    entry.unlink(missing_ok=True)


@contextlib.contextmanager
def attempting(path: Path | None, name: str, resume: bool) -> Iterator[Attempt]:
    """Lock the folder, or a new one under ./runs. An error undoes the attempt."""
    nearest = (path or Path("runs")).absolute()
    missing = [folder for folder in (nearest, *nearest.parents) if not folder.exists()]
    if path is None:
        missing.insert(0, path := new_run_path(name))
    folder, attempt = RunFolder(path), None
    try:
        with folder.locked(resume):
            attempt = Attempt(folder)
            try:
                yield attempt
            except Exception:
                attempt.undo()
                raise
    except Exception:
        if attempt and not folder.holds_run():
            with contextlib.suppress(OSError):  # A folder that is not empty stays.
                (path / ".lock").unlink(missing_ok=True)
                for made in missing:
                    made.rmdir()
        raise
