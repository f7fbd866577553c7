"""Making levels by playing backwards from a solved one, so that each has a solution."""

import numpy as np

from ponder._jit import inlined, kernel
from ponder.envs.builtin.sokoban.board import BOX, GOAL, MOVES, PLAYER, WALL, Board
from ponder.errors import PonderError
from ponder.streams import Stream, integer, uniform

N_TRIES = 10_000
N_REVERSE_MOVES = 1000
TURN_CHANCE, PULL_CHANCE = 0.35, 0.8


def generate(rng: np.random.Generator, size: tuple[int, int], n_boxes: int) -> Board:
    """Return a level in which no box starts on a goal."""
    stream = rng.integers(2**63, size=1, dtype=np.uint64)
    board, best = np.empty((2, *size), np.uint8)
    for _ in range(N_TRIES):
        if _try_level(board, best, n_boxes, stream):
            return best.copy()
    raise PonderError(f"Found no level of size {size} with room for {n_boxes} boxes.")


@kernel
def _try_level(board: Board, best: Board, n_boxes: int, stream: Stream) -> bool:
    """Keep in `best` the position, of all that are met, whose boxes are furthest from goals."""
    if _carve(board, stream) < 2 * n_boxes + 2:
        return False
    for _ in range(n_boxes):
        board[_empty_cell(board, stream)] = GOAL | BOX
    row, column = _empty_cell(board, stream)
    best_score, direction = 0, 0
    for _ in range(N_REVERSE_MOVES):
        if uniform(stream) < 0.6:
            direction = integer(stream, 4)
        down, right = MOVES[direction]
        if board[row + down, column + right] & (WALL | BOX):
            continue
        if board[row - down, column - right] & BOX != 0 and uniform(stream) < PULL_CHANCE:
            board[row - down, column - right] ^= BOX
            board[row, column] |= BOX
        row, column = row + down, column + right
        score = _spread(board)
        if score >= max(best_score, 1):
            best_score = score
            for index in range(board.size):
                best.flat[index] = board.flat[index]
            best[row, column] |= PLAYER
    return best_score > 0


@inlined
def _carve(board: Board, stream: Stream) -> int:
    """Dig a room by a random walk with a varying brush, and return its area."""
    height, width = board.shape
    board.fill(WALL)
    row, column, direction, area = height // 2, width // 2, 0, 0
    for _ in range(height * width // 2):
        if uniform(stream) < TURN_CHANCE:
            direction = integer(stream, 4)
        down, right = MOVES[direction]
        row, column = min(max(row + down, 1), height - 2), min(max(column + right, 1), width - 2)
        for y in range(row, min(row + 1 + integer(stream, 2), height - 1)):
            for x in range(column, min(column + 1 + integer(stream, 2), width - 1)):
                area += board[y, x]
                board[y, x] = 0
    return area


@inlined
def _empty_cell(board: Board, stream: Stream) -> tuple[int, int]:
    row = column = 0  # A wall.
    while board[row, column]:
        row, column = integer(stream, board.shape[0]), integer(stream, board.shape[1])
    return row, column


@inlined
def _spread(board: Board) -> int:
    """Sum each box's distance to the nearest goal, or return 0 if a box is on one."""
    total, width, cells = 0, board.shape[1], board.reshape(-1)
    for box in range(board.size):
        if cells[box] & BOX:
            nearest = board.size
            for goal in range(board.size):
                if cells[goal] & GOAL:
                    distance = abs(box // width - goal // width) + abs(box % width - goal % width)
                    nearest = min(nearest, distance)
            if nearest == 0:
                return 0
            total += nearest
    return total
