"""Showing how a swarm is getting on."""

import contextlib
from collections.abc import Callable, Iterator

from rich import progress


@contextlib.contextmanager
def progress_bar(n_epochs: int, shown: bool) -> Iterator[Callable[[int, float], None]]:
    """Give a function that takes the epochs done and the best reward."""
    columns = "epoch", progress.MofNCompleteColumn(), progress.BarColumn(), "{task.description}"
    if not shown:
        yield lambda epoch, best: None
        return
    with progress.Progress(*columns, progress.TimeElapsedColumn()) as bar:
        task = bar.add_task("", total=n_epochs)
        yield lambda epoch, best: bar.update(task, completed=epoch, description=f"best {best:.6g}")
