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
_ROW = re.compile(f"(?=.*#)(?:\\d*[{_CELLS}(]|[|)])+")
_COMMENT_BLOCK = re.compile(r"^ *comment: *$.*?^ *comment[-_ ]end", re.I | re.M | re.S)
_PIECE = re.compile(r"[$@+pPb]")
_RUN = re.compile(r"(\d{1,3})(?:\(([^()]+)\)|([^\d()]))")
_Row = tuple[int, str]  # With its line number.


def read_sokoban_levels(path: str | os.PathLike[str]) -> list[Board]:
    """Read a file of levels, or a folder's .txt, .xsb and .sok files in the order of their names.

    Each level is a read-only array of flags, [height, width]. What the player cannot reach is wall.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise PonderError(f"There is no file or folder of Sokoban levels at {path}.")
    inside = (
        file
        for file in sorted(path.glob("[!.]*"))
        if file.suffix.lower() in _SUFFIXES and file.is_file()
    )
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
    text = file.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise PonderError(f"{file} is not plain text. Save it as UTF-8.")
    text = _COMMENT_BLOCK.sub(lambda block: "\n" * block[0].count("\n"), text)
    lines = ["", *(line.partition(";")[0].rstrip() for line in text.split("\n")), ""]
    is_row = [bool(_ROW.fullmatch(line)) for line in lines]
    levels: list[Board] = []
    for are_rows, group in itertools.groupby(range(len(lines)), is_row.__getitem__):
        numbers, name = list(group), f"{file}, level {len(levels) + 1}"
        rows = _without_titles([(number, lines[number]) for number in numbers]) if are_rows else []
        if not any(_PIECE.search(line) for _, line in rows):  # Text, or a banner of walls.
            suspects = [n for n in numbers if "$" in lines[n] and not _ROW.fullmatch(lines[n])]
            _refuse_spoilt_rows(suspects, lines, is_row, name)
            continue
        try:
            levels.append(_board(rows, name))
        except PonderError:
            _refuse_spoilt_rows([numbers[0] - 1, numbers[-1] + 1], lines, is_row, name)
            raise
    return levels


def _without_titles(rows: list[_Row]) -> list[_Row]:
    """Drop lines such as "#" or "### 12 ###" from the ends of a board."""
    is_packed = any(re.search(r"\d", line) and _PIECE.search(line) for _, line in rows)

    def is_title(row: _Row) -> bool:
        # Beside a packed board a number may be a run length, though never a length of 1.
        number = r"(?<!\d)1(?!\d)" if is_packed else r"\d"
        return row[1].strip() == "#" or bool(re.search(number, row[1]))

    for _ in range(2):
        rows = list(itertools.dropwhile(is_title, rows))[::-1]
    return rows


def _refuse_spoilt_rows(
    numbers: list[int], lines: list[str], is_row: list[bool], level: str
) -> None:
    """A row with a slip in it reads as text. It shows by its walls, and by the rows around it."""
    for number in numbers:
        if "#" in lines[number] and (unknown := _UNKNOWN.search(lines[number])):
            n_neighbours = is_row[number - 1] + is_row[number + 1]
            is_near = len(_UNKNOWN.findall(lines[number])) == 1 and lines[number].count("#") > 2
            if n_neighbours == 2 or (n_neighbours and is_near):
                raise PonderError(f"{level}, line {number}: unknown character {unknown[0]!r}.")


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
    """Undo the run lengths of .sok files, in which 4# is four walls and 2(# ) repeats a group."""
    count = 1
    while count and len(line) <= MAX_SIZE * (MAX_SIZE + 1):
        line, count = _RUN.subn(lambda run: int(run[1]) * (run[2] or run[3]), line, count=1)
    return line
