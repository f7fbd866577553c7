"""Games of getting so many pieces in a line."""

from typing import Any, NamedTuple

import gin
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from ponder.envs.compiled import CompiledGame
from ponder.errors import require_count
from ponder.streams import Stream

_COLOURS = (255, 255, 255), (225, 130, 50), (40, 60, 90)
_CELL_PIXELS = 48


class Rules(NamedTuple):
    """With `gravity`, an action is a column. Without it, it is a cell."""

    height: int
    width: int
    line: int
    gravity: bool


class LineGame(CompiledGame):
    """The first to make a line wins 1. A full board is a draw.

    A state is the cells from the top left (0 for empty, else the player + 1), and then the number
    of moves made. An observation is [height, width, 2]: the mover's pieces, and the other's.

    Args:
        max_opening_moves: An episode begins after up to this many random moves, which varies
            self-play.
    """

    metadata = {"render_modes": ["rgb_array", "ansi"], "render_fps": 2}  # noqa: RUF012
    max_return = 1.0
    rules: Rules

    def __init__(self, max_opening_moves: int = 0, render_mode: str | None = None) -> None:
        super().__init__(self.rules, render_mode=render_mode)
        require_count("max_opening_moves", max_opening_moves, minimum=0)
        self._max_opening_moves = max_opening_moves
        height, width, _, gravity = self.rules
        self.observation_space = spaces.Box(0, 1, (height, width, 2), np.uint8)
        self.action_space = spaces.Discrete(width if gravity else height * width)

    def initial_state(self) -> NDArray[np.int8]:
        self.state = np.zeros(self.rules.height * self.rules.width + 1, np.int8)
        for _ in range(self.np_random.integers(self._max_opening_moves + 1)):
            action = self.np_random.choice(np.flatnonzero(self.action_masks()))
            state, _, _, is_over = self._advance(int(action), np.zeros(1, np.uint64))
            if is_over:
                break
            self.state = state
        return self.state

    @staticmethod
    def transition(
        state: NDArray[np.int8], action: int, params: Rules, stream: Stream
    ) -> tuple[float, bool]:
        height, width, line, gravity = params
        row, column = divmod(action, width)
        while gravity and row + 1 < height and not state[(row + 1) * width + column]:
            row += 1
        piece = state[row * width + column] = 1 + state[-1] % 2
        state[-1] += 1
        for down, right in ((0, 1), (1, 0), (1, 1), (1, -1)):
            length = 1
            for way in (1, -1):
                y, x = row + way * down, column + way * right
                while 0 <= y < height and 0 <= x < width and state[y * width + x] == piece:
                    length, y, x = length + 1, y + way * down, x + way * right
            if length >= line:
                return 1.0, True
        return 0.0, state[-1] == height * width

    @staticmethod
    def observe(state: NDArray[np.int8], params: Rules, observation: NDArray[np.uint8]) -> None:
        own = 1 + state[-1] % 2
        for cell in range(len(state) - 1):
            observation[2 * cell] = state[cell] == own
            observation[2 * cell + 1] = state[cell] == 3 - own

    @staticmethod
    def mask_actions(state: NDArray[np.int8], params: Rules, mask: NDArray[np.bool_]) -> None:
        for action in range(len(mask)):  # A column's number is also that of its top cell.
            mask[action] = state[action] == 0

    @staticmethod
    def player_to_move(state: NDArray[np.int8], params: Rules) -> int:
        return int(state[-1] % 2)

    def get_action_meanings(self) -> list[str]:
        """Name the actions as the text board numbers them, from 1."""
        return [str(action + 1) for action in range(self._actions.n)]

    def render(self) -> Any:
        """Draw the board as text, where player 0 is X, or as a picture."""
        board = self.state[:-1].reshape(self.rules.height, self.rules.width)
        if self.render_mode == "ansi":
            names = np.reshape(self.get_action_meanings(), (-1, self.rules.width))
            empty = "." if self.rules.gravity else names
            rows = np.select([board == 1, board == 2], ["X", "O"], empty).tolist()
            return "\n".join(map(" ".join, [*rows, *names[: int(self.rules.gravity)]]))
        across = np.linspace(-1, 1, _CELL_PIXELS)
        disc = np.tile(np.hypot(across, across[:, None]) < 0.8, board.shape)
        pieces = np.array(_COLOURS, np.uint8)[board.repeat(_CELL_PIXELS, 0).repeat(_CELL_PIXELS, 1)]
        return np.where(disc[:, :, None], pieces, np.array([200, 205, 210], np.uint8))


@gin.configurable
class TicTacToe(LineGame):
    """Three in a line on 3 × 3 cells. An action is a cell, row by row."""

    rules = Rules(height=3, width=3, line=3, gravity=False)


@gin.configurable
class ConnectFour(LineGame):
    """Four in a line on 6 × 7 cells. An action drops a piece down a column."""

    rules = Rules(height=6, width=7, line=4, gravity=True)
