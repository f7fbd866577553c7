"""Reading levels from Boxoban, .xsb and .sok files."""

import functools
import itertools
import os
import re
from pathlib import Path

import numpy as np

from ponder.envs.sokoban.board import (
    BOX,
    GOAL,
    MAX_SIZE,
    PLAYER,
    REACHED,
    SYMBOLS,
    WALL,
    Board,
    flood,
)
from ponder.errors import PonderError

_SUFFIXES = (".txt", ".xsb", ".sok")
_OTHER_SPELLINGS = str.maketrans("-_pPbB", "  @+$*")
_FLAGS = bytes(SYMBOLS.get(chr(code), 0) for code in range(256))
_CELLS = r" #.$*@+\-_pPbB"
_UNKNOWN = re.compile(f"[^{_CELLS}]")
_WHOLE_ROW = re.compile(f"[{_CELLS}0-9|]*")
_Row = tuple[int, str]  # With its line number.


def read_sokoban_levels(path: str | os.PathLike[str]) -> list[Board]:
    """Read a file of levels, or a folder's .txt, .xsb and .sok files in the order of their names.

    Each level is a read-only array of flags, [height, width]. What the player cannot reach is wall.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise PonderError(f"There is no file or folder of Sokoban levels at {path}.")
    inside = (file for file in sorted(path.glob("[!.]*")) if file.suffix.lower() in _SUFFIXES)
    files = inside if path.is_dir() else [path]
    levels = [
        level
        for file in files
        for level in _read(file.absolute(), file.stat().st_mtime_ns, file.stat().st_size)
    ]
    if not levels:
        raise PonderError(f"{path} holds no Sokoban levels.")
    return levels


@functools.lru_cache(maxsize=1024)  # Every env of a run reads the same files.
def _read(file: Path, *version: int) -> list[Board]:
    # Only titles and comments hold more than ASCII, in any encoding.
    lines = file.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    rows = ((number, line.partition(";")[0].rstrip()) for number, line in enumerate(lines, 1))
    levels: list[Board] = []
    for is_board, group in itertools.groupby(rows, lambda row: _is_board_row(row[1])):
        run = list(group)
        is_rule = (
            len(run) == 1 and len(set(run[0][1].strip())) == 1
        )  # Such as ######## in a header.
        if is_board and not is_rule:
            levels.append(_board(run, f"{file}, level {len(levels) + 1}"))
    return levels


def _is_board_row(line: str) -> bool:
    if _WHOLE_ROW.fullmatch(line):
        return "#" in line and not re.fullmatch(r" *#+ *\d+", line)  # Not a title such as "# 12".
    # A row with a slip in it must be refused, and not be taken for a comment.
    walled = line.lstrip(" \t-_").startswith("#")
    return walled and not re.search(r"[^\W\d_]{3}", line)


def _board(run: list[_Row], level: str) -> Board:
    def fault(row: int, problem: str) -> PonderError:
        return PonderError(f"{level}, line {rows[row][0]}: {problem}.")

    rows = [(number, part) for number, line in run for part in _expanded(line).split("|") if part]
    for index, (_, row) in enumerate(rows):
        if unknown := _UNKNOWN.search(row):
            raise fault(index, f"unknown character {unknown[0]!r}")
        if index >= MAX_SIZE or len(row) > MAX_SIZE:
            raise fault(index, f"a level may have {MAX_SIZE} rows and {MAX_SIZE} columns")
    width = max(len(row) for _, row in rows)
    text = "".join(row.ljust(width) for _, row in rows).translate(_OTHER_SPELLINGS)
    board = np.frombuffer(text.encode().translate(_FLAGS), np.uint8).reshape(-1, width).copy()

    players = [index // width for index, cell in enumerate(text) if cell in "@+"]
    if len(players) != 1:
        raise fault(players[1] if players else 0, f"there are {len(players)} players, and not one")
    n_boxes, n_goals = (np.count_nonzero(board & flag) for flag in (BOX, GOAL))
    if n_boxes != n_goals or not n_boxes:
        raise fault(
            0, f"there are {n_boxes} boxes and {n_goals} goals, and each box needs its goal"
        )
    flood(board, PLAYER, 1)
    outside = board < REACHED
    leaks = ~outside
    leaks[1:-1, 1:-1] = False
    if leaks.any():
        raise fault(_leaking_row(rows, ~outside, leaks), "the wall is open")
    # Some levels are decorated with boxes on goals that nobody can reach.
    if (lost := outside & ((board == BOX) | (board == GOAL))).any():
        raise fault(lost.any(axis=1).argmax(), "a box or goal is out of the player's reach")
    board[outside] = WALL
    board %= REACHED
    board.flags.writeable = False
    return board


def _leaking_row(rows: list[_Row], reached: np.ndarray, leaks: np.ndarray) -> int:
    """Prefer a row that stops short, or starts with no wall: the leak may have spread from it."""
    for index, (_, row) in enumerate(rows):
        inner = row.translate(_OTHER_SPELLINGS).strip()
        if reached[index].any() and (inner[0] != "#" or inner[-1] != "#" or inner.count("#") == 1):
            return index
    return int(leaks.any(axis=1).argmax())


def _expanded(line: str) -> str:
    """Undo the run-length encoding of .sok files, in which 4# is four walls."""
    return re.sub(r"(\d{1,3})(\D)", lambda run: int(run[1]) * run[2], line)
