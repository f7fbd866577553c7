"""Learning curves."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ponder.config.loading import Source
from ponder.errors import PonderError, suggestion
from ponder.runner import Run
from ponder.runner.settings import essential_bindings

MAX_LABEL_BINDINGS = 2

Curve = tuple[np.ndarray, np.ndarray]


def plot(
    runs: Sequence[Source] | Source,
    output: Source | None = None,
    metrics: Sequence[str] = ("return_mean",),
    x: str = "env_steps",
) -> Any:
    """Draw a panel for each metric, and return the Matplotlib figure.

    Runs that differ only by seed share a line, their mean, and a band from the lowest
    to the highest of them.
    """
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, MaxNLocator

    given = [runs] if isinstance(runs, str | os.PathLike) else runs
    groups = _group([Run(run) for run in given])
    metrics = [metrics] if isinstance(metrics, str) else metrics
    # Folder names and bindings are text, not mathematics.
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(7, 0.8 + 2.8 * len(metrics)), dpi=130, layout="constrained")
        panels = figure.subplots(len(metrics), sharex=True, squeeze=False)[:, 0]
        for panel, metric in zip(panels, metrics, strict=True):
            _require_metrics([run for _, group in groups for run in group], x, metric)
            lines = [_draw(panel, [_curve(run, x, metric) for run in group]) for _, group in groups]
            panel.set_ylabel(metric)
            panel.grid(alpha=0.25)
            panel.spines[["top", "right"]].set_visible(False)
        panels[-1].set_xlabel(x)
        if x == "epoch":
            panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
        if panels[-1].get_xlim()[1] >= 1000:
            panels[-1].xaxis.set_major_formatter(EngFormatter(sep=""))
        labels = [label for label, _ in groups]
        figure.legend(lines, labels, loc="outside upper left", frameon=False)
        if output is not None:
            formats = figure.canvas.get_supported_filetypes().keys() - {"pgf"}  # That needs TeX.
            if Path(output).suffix[1:].lower() not in formats:
                raise PonderError(f"Cannot write a plot to {output}: use .png, .svg or .pdf.")
            Path(output).parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(output)
    return figure


def _group(runs: Sequence[Run]) -> list[tuple[str, list[Run]]]:
    """Gather runs of one config, and label each group by what sets it apart."""
    if not runs:
        raise PonderError("No run was given.")
    groups: dict[frozenset[tuple[str, str]], list[Run]] = {}
    for run in {run.path.resolve(): run for run in runs}.values():
        groups.setdefault(frozenset(essential_bindings(run.config).items()), []).append(run)
    shared = frozenset.intersection(*groups)
    labelled = []
    for bindings, group in groups.items():
        label = group[0].path.resolve().name
        if len(group) > 1:
            stem = (
                re.sub(r"[-_. ]*(seed)?[-_.\d]*$", "", label) or group[0].path.resolve().parent.name
            )
            label = f"{stem} (mean and range of {len(group)} runs)"
        if 0 < len(own := sorted(bindings - shared)) <= MAX_LABEL_BINDINGS:
            label += ": " + ", ".join(f"{name} = {value}" for name, value in own)
        labelled.append((label, group))
    return labelled


def _require_metrics(runs: Sequence[Run], *names: str) -> None:
    rows = [row for run in runs for row in run.metrics]
    known = {name for row in rows for name, value in row.items() if value is not None}
    if not known:
        raise PonderError("These runs have not finished an epoch yet.")
    for name in names:
        if name not in known:
            hint = suggestion(name, known) or f" They have {', '.join(sorted(known))}."
            raise PonderError(f"These runs have no metric {name!r}.{hint}")


def _curve(run: Run, x: str, metric: str) -> Curve:
    points = [(row.get(x), row.get(metric)) for row in run.metrics]
    xs, ys = np.array([point for point in points if None not in point], float).reshape(-1, 2).T
    return xs, ys


def _draw(panel: Any, curves: Sequence[Curve]) -> Any:
    grid = np.unique(np.concatenate([xs for xs, _ in curves]))
    # Runs reach an epoch at different steps, so each is interpolated within its own span.
    values = [np.interp(grid, xs, ys, np.nan, np.nan) for xs, ys in curves if len(xs)]
    if not values:
        return panel.plot([], [])[0]
    (line,) = panel.plot(grid, np.nanmean(values, axis=0), marker="o" if len(grid) < 12 else "")
    if len(values) > 1:
        low, high = np.nanmin(values, axis=0), np.nanmax(values, axis=0)
        panel.fill_between(grid, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    return line
