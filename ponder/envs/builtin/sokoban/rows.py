"""From lines of a level file that could be rows, to the checked boards among them."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ponder.envs.builtin.sokoban.board import (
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

CELLS = r" #.$*@+\-_pPbB"
_OTHER_SPELLINGS = str.maketrans("-_pPbB", "  @+$*")
_FLAGS = bytes(SYMBOLS.get(chr(code), 0) for code in range(256))
_UNKNOWN = re.compile(f"[^{CELLS}]")
_PIECE = re.compile(r"[$@+pPb]")
_PACKING = re.compile(r"[\d()]")
_RUN = re.compile(r"(\d*)(\D)")
# A comment that happens to be spelt in cells: "#", "#-----", "# 2.", "# 1+" or "#+++".
_REMARK = re.compile(r" *#(?:[^#|$@+pPb\d]*| [^#|$@+pPb]*| *(?:\d[\d.\- ]*)?([$@+pPb])\1*|\d+\.)")
# A number that is no run length: one set off by spaces, or 1.
_NUMBER = re.compile(r" \d[\d.\-]* |(?<!\d)1(?!\d)")
# Such a row is never a title, which spares most levels the search for their rooms.
_PLAIN_ROW = re.compile(rf"#[^\d()]{{0,{MAX_SIZE - 2}}}#")
_MAX_LINE = 2 * MAX_SIZE * MAX_SIZE
_TOO_LARGE = f"a level may have {MAX_SIZE} rows and {MAX_SIZE} columns"

Line = tuple[int, str]  # With its number in the file.


class LevelError(Exception):
    """A level is faulty. Its reader adds the file's name and the level's number."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}.")
        self.n_read = 0  # The good levels before it, among the lines that were being read.


class _Row(NamedTuple):
    number: int
    line: str  # As it was written.
    cells: str  # With run lengths undone, in the usual symbols.

    @property
    def has_player(self) -> bool:
        return ("@" in self.cells or "+" in self.cells) and not _REMARK.fullmatch(self.line)


def read_boards(lines: Sequence[Line], drops_margin: bool) -> list[Board]:
    """Read every level in some consecutive lines, and leave out titles and banners."""
    rows = [
        _Row(number, line, cells)
        for number, line in lines
        for cells in _expanded(line).translate(_OTHER_SPELLINGS).split("|")
        if cells
    ]
    boards: list[Board] = []
    try:
        for level in filter(_is_level, _split(rows)):
            boards.append(_board(level, drops_margin))
    except LevelError as error:
        error.n_read = len(boards)
        raise
    return boards


def _expanded(line: str) -> str:
    """Undo the run lengths of .sok files, in which 4# is four walls and 2(# ) repeats a group.

    A line whose numbers or brackets cannot be part of a level is returned as it is.
    """
    if not _PACKING.search(line):
        return line
    text, groups = "", []
    for digits, symbol in _RUN.findall(line):
        count = int(digits[:4] or 1)
        if symbol == "(":
            groups.append((text, count))
            text = ""
        elif symbol != ")":
            text += symbol * count
        elif groups and not digits:
            before, count = groups.pop()
            text = before + text * count
        else:
            return line
        if len(digits) > 3 or not 0 < count <= MAX_SIZE or len(text) > _MAX_LINE:
            return line
    return line if groups else text


def _split(rows: list[_Row]) -> Iterator[list[_Row]]:
    """Cut rows at titles and between levels. A row that encloses a player is never a title."""
    players = [index for index, row in enumerate(rows) if row.has_player]
    if len(players) == 1 and all(_PLAIN_ROW.fullmatch(row.line) for row in rows):
        yield rows
        return
    rooms = list(_rooms(rows, players))
    needed = {index for room in rooms for index in room}
    is_packed = not rooms or any(_PACKING.search(rows[index].line) for index in needed)
    starts, last_start = {room.start for room in rooms}, rooms[-1].start if rooms else 0
    piece: list[int] = []
    has_room = False
    for index, row in enumerate(rows):
        is_title = index not in needed and _is_title(row, is_packed)
        is_lone_wall = row.line.strip() == "#"  # Between other rows, it is part of a drawing.
        # Spare rows between two levels go with the first, for as long as they touch it.
        is_apart = index < last_start and index not in needed and not _touch(rows[index - 1], row)
        if (is_title and not is_lone_wall) or (has_room and (index in starts or is_apart)):
            yield _without_last_titles(rows, piece, needed)
            piece, has_room = [], False
        if not is_title or (is_lone_wall and piece):
            piece.append(index)
            has_room |= index in needed
    yield _without_last_titles(rows, piece, needed)


def _touch(above: _Row, below: _Row) -> bool:
    return ("#", "#") in zip(above.cells, below.cells, strict=False)


def _without_last_titles(rows: list[_Row], piece: list[int], needed: set[int]) -> list[_Row]:
    while piece and piece[-1] not in needed and rows[piece[-1]].line.strip() == "#":
        piece.pop()
    return [rows[index] for index in piece]


def _is_title(row: _Row, is_packed: bool) -> bool:
    """Tell whether a row, if no level needs it, is a title such as "### 12 ###", or a rule."""
    if _REMARK.fullmatch(row.line):
        return True
    if "|" in row.line or _PIECE.search(row.line):
        return False
    if _PACKING.search(row.line):
        return not is_packed or bool(_NUMBER.search(row.line) or _UNKNOWN.search(row.cells))
    return len(row.cells.strip()) > MAX_SIZE


def _rooms(rows: list[_Row], players: list[int]) -> Iterator[range]:
    """Find the rows that enclose each player. An open wall takes all the rest, to be refused."""
    free = 0
    for player, following in itertools.pairwise([*players, len(rows)]):
        start, stop = max(free, player - MAX_SIZE), min(following, player + MAX_SIZE)
        board = _flags([row.cells[:_MAX_LINE] for row in rows[start:stop]])
        board[np.arange(start, stop) != player] &= WALL
        flood(board, PLAYER, 1)
        reached = board >= REACHED
        if not reached.any() or _leaks(reached).any():
            titles = itertools.takewhile(lambda row: _is_title(row, True), rows[free:player])
            yield range(free + len(list(titles)), len(rows))
            return
        inside = start + np.flatnonzero(reached.any(axis=1))
        free = inside[-1] + 2
        yield range(inside[0] - 1, free)


def _is_level(rows: list[_Row]) -> bool:
    """A banner has no player, no loose box, and no empty goal between its walls."""
    return any(_PIECE.search(row.cells) for row in rows) or any(
        "." in row.cells[row.cells.find("#") : row.cells.rfind("#")] for row in rows[1:-1]
    )


def _flags(rows: Sequence[str]) -> Board:
    width = max(map(len, rows))
    text = "".join(row.ljust(width) for row in rows).encode(errors="replace")
    return np.frombuffer(text.translate(_FLAGS), np.uint8).reshape(-1, width).copy()


def _leaks(reached: np.ndarray) -> np.ndarray:
    leaks = reached.copy()
    leaks[1:-1, 1:-1] = False
    return leaks


def _board(rows: list[_Row], drops_margin: bool) -> Board:
    def fault(row: int, problem: str) -> LevelError:
        return LevelError(rows[row].number, problem)

    texts = [row.cells for row in rows]
    if drops_margin or max(map(len, texts)) > MAX_SIZE:
        margin = min(len(text) - len(text.lstrip()) for text in texts if text.strip())
        texts = [text[margin:].rstrip() for text in texts]
    for index, text in enumerate(texts):
        if _UNKNOWN.search(text):
            raise fault(index, f"the run lengths or brackets are wrong, and {_TOO_LARGE}")
        if index >= MAX_SIZE or len(text) > MAX_SIZE:
            raise fault(index, _TOO_LARGE)
    board = _flags(texts)

    players = np.nonzero(board & PLAYER)[0]
    if len(players) != 1:
        row = players[1] if len(players) else 0
        raise fault(row, f"there are {len(players)} players, and not one")
    n_boxes, n_goals = (np.count_nonzero(board & flag) for flag in (BOX, GOAL))
    if n_boxes != n_goals or not n_boxes:
        raise fault(
            0, f"there are {n_boxes} boxes and {n_goals} goals, and each box needs its goal"
        )
    flood(board, PLAYER, 1)
    outside = board < REACHED
    if (leaks := _leaks(~outside)).any():
        raise fault(_leaking_row(texts, ~outside, leaks), "the wall is open")
    # Some levels are decorated with boxes on goals that nobody can reach.
    if (lost := outside & ((board == BOX) | (board == GOAL))).any():
        raise fault(lost.any(axis=1).argmax(), "a box or goal is out of the player's reach")
    board[outside] = WALL
    board %= REACHED
    board.flags.writeable = False
    return board


def _leaking_row(texts: list[str], reached: np.ndarray, leaks: np.ndarray) -> int:
    """Prefer a row that stops short, or starts with no wall: the leak may have spread from it."""
    for index, inner in enumerate(map(str.strip, texts)):
        is_walled = inner.startswith("#") and inner.endswith("#") and inner.count("#") > 1
        if reached[index].any() and not is_walled:
            return index
    return int(leaks.any(axis=1).argmax())
