"""Showing a run's progress: live in a terminal, and as plain lines when piped."""

from collections.abc import Sequence
from pathlib import Path

import gin
from rich import progress
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from ponder.runner.loggers import Logger, Metrics

_IN_LINES = (
    *("env_steps", "return_mean", "solved_rate", "loss", "model_error_1"),
    *("eval_return_mean", "eval_network_return_mean"),
)
_BARS = "▁▂▃▄▅▆▇█"
_CURVE_WIDTH = 48


@gin.configurable
class TerminalLogger(Logger):
    """A progress bar over the latest metrics and a small learning curve."""

    def begin(self, output_dir: Path, n_epochs: int | None, history: Sequence[Metrics]) -> None:
        console = Console()
        resumed = f", from epoch {len(history)}" if history else ""
        print(f"Training in {output_dir}{resumed}", flush=True)
        self._live: Live | None = None
        if not console.is_terminal and not console.is_jupyter:
            return
        self._returns = [metrics["return_mean"] for metrics in history]
        self._latest: Metrics = {}
        self._bar = progress.Progress(
            "epoch",
            progress.MofNCompleteColumn(),
            progress.BarColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
        )
        self._task = self._bar.add_task("", total=n_epochs, completed=len(history))
        self._live = Live(self._bar, console=console, refresh_per_second=2)
        self._live.start()

    def log(self, metrics: Metrics) -> None:
        if self._live is None:
            shown = [key for key in _IN_LINES if metrics.get(key) is not None]
            cells = (f"{key} {_format(metrics[key])}" for key in shown)
            print(f"epoch {metrics['epoch']}", *cells, sep="  ", flush=True)
            return
        self._returns.append(metrics["return_mean"])
        self._latest |= {k: v for k, v in metrics.items() if v is not None and k != "epoch"}
        self._bar.advance(self._task)
        table = Table.grid(padding=(0, 2))
        entries = [
            (Text(key, "dim"), Text(_format(value), justify="right"))
            for key, value in self._latest.items()
        ]
        half = -(-len(entries) // 2)
        for left, right in zip(entries[:half], [*entries[half:], ()], strict=False):
            table.add_row(*left, *right)
        self._live.update(Group(self._bar, _curve(self._returns), table))

    def close(self) -> None:
        if self._live is not None:
            self._live.stop()


def _format(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _curve(returns: Sequence[float]) -> Text:
    shown = returns[:: -max(1, -(-len(returns) // _CURVE_WIDTH))][::-1]
    low, high = min(shown), max(shown)
    levels = (round(7 * (value - low) / (high - low or 1)) for value in shown)
    bars = "".join(_BARS[level] for level in levels)
    return Text.assemble("return ", (bars, "green"), f" {_format(low)} to {_format(high)}")
