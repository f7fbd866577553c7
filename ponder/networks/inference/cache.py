"""Evaluating no row twice."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

Arrays = Sequence[np.ndarray]
_Form = list[tuple[tuple[int, ...], np.dtype]]

MAX_BYTES = 1 << 26
_BYTES_AN_ENTRY = 150  # What Python spends besides the row and its result.


class RowCache:
    """Remembers a function's results by the bytes of each row. When full, it drops the older half.

    The function must give equal rows equal results, whatever they are batched with.

    Args:
        max_rows: A bound besides `MAX_BYTES`. With 0, only a batch's own rows are merged.

    Attributes:
        n_repeats: How many rows have been answered without the function.
    """

    def __init__(self, max_rows: float = math.inf) -> None:
        self._max_rows, self.n_repeats = max_rows, 0
        self._results: dict[bytes, bytes] = {}
        # The shape and dtype of each part of a row, and of a result.
        self._input_form: _Form = []
        self._output_form: _Form = []
        self._record = np.dtype([])  # A result's parts, end to end.

    def clear(self) -> None:
        """Forget every result."""
        self._results = {}

    def predict(self, inputs: Arrays, function: Callable[[Arrays], Arrays]) -> Arrays:
        """Map arrays [n, ...] to arrays [n, ...], and give `function` only the new rows."""
        if not len(inputs[0]) or any(batch.dtype.hasobject for batch in inputs):
            return function(inputs)
        if (form := _form_of(inputs)) != self._input_form:
            self._input_form, self._results = form, {}
        keys, results = _bytes_by_row(inputs), self._results
        new = {key: row for row, key in enumerate(keys) if key not in results}
        if new:
            are_all_new, rows = len(new) == len(keys), list(new.values())
            outputs = function(inputs if are_all_new else [batch[rows] for batch in inputs])
            if (form := _form_of(outputs)) != self._output_form:
                self._output_form = form
                self._record = np.dtype([("", dtype, shape) for shape, dtype in form])
                results.clear()
                if not new.keys() >= set(keys):  # The others' results were of the old form.
                    return function(inputs)
            results.update(zip(new, _bytes_by_row(outputs), strict=True))
        self.n_repeats += len(keys) - len(new)
        if len(new) < len(keys):
            records = np.frombuffer(b"".join(map(results.__getitem__, keys)), self._record)
            outputs = [records[name].copy() for name in self._record.names or ()]
        n_bytes = len(keys[0]) + self._record.itemsize + _BYTES_AN_ENTRY
        if len(results) > (capacity := min(self._max_rows, MAX_BYTES // n_bytes)):
            n_dropped = len(results) - int(capacity) // 2
            self._results = dict(itertools.islice(results.items(), n_dropped, None))
        return outputs


def _form_of(batches: Arrays) -> _Form:
    return [(batch.shape[1:], batch.dtype) for batch in batches]


def _bytes_by_row(batches: Arrays) -> list[bytes]:
    """Join each row's parts end to end."""
    if (n := len(batches[0])) == 1:
        return [b"".join([batch.tobytes() for batch in batches])]
    parts = [np.ascontiguousarray(batch).reshape(n, -1).view(np.uint8) for batch in batches]
    rows = np.concatenate(parts, axis=1)
    return rows.view(f"V{rows.shape[1]}").ravel().tolist()
