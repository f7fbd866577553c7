"""Sharing kernels among threads. They release the GIL, so the threads really run at once."""

import functools
import os
from collections.abc import Callable
from concurrent import futures

import numba


def default_thread_count() -> int:
    """Return `NUMBA_NUM_THREADS`: one for each usable core, or a worker's share of them."""
    return numba.config.NUMBA_NUM_THREADS


def run_in_threads(function: Callable[[int], None], n_threads: int) -> None:
    """Call `function(i)` for each i below `n_threads`, all at once. This thread takes 0."""
    others = [_pool(os.getpid()).submit(function, index) for index in range(1, n_threads)]
    try:
        function(0)
    finally:
        futures.wait(others)  # They write into the caller's arrays.
    for other in others:
        other.result()


@functools.cache
def _pool(process_id: int) -> futures.ThreadPoolExecutor:
    """One for each process, since a fork inherits no threads. They start only as needed."""
    return futures.ThreadPoolExecutor(max_workers=1024, thread_name_prefix="ponder")
