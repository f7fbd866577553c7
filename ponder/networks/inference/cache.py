"""Evaluating no row twice."""

import math
from collections.abc import Callable, Sequence

import numpy as np

Arrays = Sequence[np.ndarray]
_Form = list[tuple[tuple[int, ...], np.dtype]]  # The shape and dtype of each part of a row.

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
        self._forms: dict[str, _Form] = {"inputs": [], "outputs": []}
        self._record = np.dtype([])  # A result's parts, end to end.

    def clear(self) -> None:
        """Forget every result."""
        self._results.clear()

    def predict(self, inputs: Arrays, function: Callable[[Arrays], Arrays]) -> Arrays:
        """Map arrays [n, ...] to arrays [n, ...], and give `function` only the new rows."""
        if not len(inputs[0]) or any(batch.dtype.hasobject for batch in inputs):
            return function(inputs)
        self._expect(inputs=_form_of(inputs))
        keys, results = _bytes_by_row(inputs), self._results
        new = {key: row for row, key in enumerate(keys) if key not in results}
        if new:
            are_all_new, rows = len(new) == len(keys), list(new.values())
            outputs = function(inputs if are_all_new else [batch[rows] for batch in inputs])
            if self._expect(outputs=_form_of(outputs)) and not new.keys() >= set(keys):
                return function(inputs)  # The others' results were of the old form.
            results.update(zip(new, _bytes_by_row(outputs), strict=True))
        self.n_repeats += len(keys) - len(new)
        if len(new) < len(keys):
            records = np.frombuffer(b"".join(map(results.__getitem__, keys)), self._record)
            outputs = [records[name].copy() for name in self._record.names or ()]
        self._trim(len(keys[0]))
        return outputs

    def in_place(
        self, row: np.ndarray, outputs: Arrays, result: np.ndarray, fill: Callable[[], None]
    ) -> Callable[[], None]:
        """Cache a function that fills `outputs`, which are the parts of `result`, from one row."""
        self._expect(inputs=_form_of([row]), outputs=_form_of(outputs))
        results, memory = self._results, result.data.cast("B")

        def answer() -> None:
            if (known := results.get(key := row.tobytes())) is None:
                fill()
                results[key] = memory.tobytes()
                if not len(results) % 16:
                    self._trim(len(key))
            else:
                memory[:] = known
                self.n_repeats += 1

        return answer

    def _expect(self, **forms: _Form) -> bool:
        """Note the forms of rows or results. If one is new, forget all and return True."""
        if is_new := self._forms | forms != self._forms:
            self._forms |= forms
            self._record = np.dtype([("", kind, shape) for shape, kind in self._forms["outputs"]])
            self.clear()
        return is_new

    def _trim(self, n_key_bytes: int) -> None:
        n_bytes = n_key_bytes + self._record.itemsize + _BYTES_AN_ENTRY
        if len(self._results) > (capacity := min(self._max_rows, MAX_BYTES // n_bytes)):
            for key in list(self._results)[: len(self._results) - int(capacity) // 2]:
                del self._results[key]


def _form_of(batches: Arrays) -> _Form:
    return [(batch.shape[1:], batch.dtype) for batch in batches]


def _bytes_by_row(batches: Arrays) -> list[bytes]:
    """Join each row's parts end to end."""
    if (n := len(batches[0])) == 1:
        return [b"".join([batch.tobytes() for batch in batches])]
    parts = [np.ascontiguousarray(batch).reshape(n, -1).view(np.uint8) for batch in batches]
    rows = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
    return rows.view(f"V{rows.shape[1]}").ravel().tolist()
