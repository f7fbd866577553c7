"""OpenSpiel's perfect-information games, as envs."""

from typing import Any

import gin
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from ponder.envs.model_env import ModelEnv
from ponder.errors import CloneError, PonderError, import_extra, suggestion


class _Position:
    """An OpenSpiel state that nothing changes, and that compares by its history."""

    def __init__(self, game: str, state: Any) -> None:
        self.game, self.state = game, state

    def __eq__(self, other: Any) -> bool:
        same_game = isinstance(other, _Position) and self.game == other.game
        return same_game and self.state.history() == other.state.history()


@gin.configurable
class OpenSpielEnv(ModelEnv):
    """A two-player, zero-sum game of perfect information. Chance draws from `np_random`.

    An observation is the game's own tensor for the mover, flattened, and then that player.

    Args:
        name: As `pyspiel.load_game` takes it, such as "othello" or "hex(board_size=5)".
    """

    __module__ = "ponder.envs.open_spiel"  # The name that stored runs hold.
    metadata = {"render_modes": ["ansi"]}  # noqa: RUF012

    def __init__(self, name: str, render_mode: str | None = None) -> None:
        pyspiel = import_extra("pyspiel", "open-spiel")
        known = pyspiel.registered_names()
        if (short := str(name).partition("(")[0]) not in known:
            raise PonderError(f"OpenSpiel has no game {name!r}.{suggestion(short, known)}")
        try:
            self.game = game = pyspiel.load_game(name)
        except pyspiel.SpielError as error:
            raise PonderError(f"Cannot load {name!r}: {error}") from None
        kind, kinds = game.get_type(), pyspiel.GameType
        for fits, need in (
            (game.num_players() == 2, "two players"),
            (kind.dynamics == kinds.Dynamics.SEQUENTIAL, "players who take turns"),
            (kind.information == kinds.Information.PERFECT_INFORMATION, "perfect information"),
            (kind.utility == kinds.Utility.ZERO_SUM, "rewards that sum to zero"),
            (kind.chance_mode != kinds.ChanceMode.SAMPLED_STOCHASTIC, "explicit chance"),
            (kind.provides_observation_tensor, "an observation tensor"),
        ):
            if not fits:
                raise PonderError(f"Ponder needs a game with {need}, and {name!r} is not one.")
        pays_at_end = kind.reward_model == kinds.RewardModel.TERMINAL
        self.max_return = game.max_utility() if pays_at_end else None
        self.observation_space = spaces.Box(-np.inf, np.inf, (game.observation_tensor_size() + 1,))
        self.action_space = spaces.Discrete(game.num_distinct_actions())
        self.render_mode = render_mode
        self._name, self._state = name, game.new_initial_state()

    def __str__(self) -> str:
        return f"<OpenSpielEnv {self.game}>"

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._state = self._after_chance(self.game.new_initial_state())
        return self._observation(), {}

    def step(self, action: Any) -> Any:
        if action not in self._state.legal_actions():
            raise PonderError(f"The action {action} is illegal here.")
        mover, before = self.to_play(), self._state
        self._state = after = self._after_chance(before.child(int(action)))
        reward = after.player_return(mover) - before.player_return(mover)
        return self._observation(), reward, after.is_terminal(), False, {}

    def to_play(self) -> int:
        """Return the player to move, or 0 once the game is over."""
        return max(self._state.current_player(), 0)

    def action_masks(self) -> NDArray[np.bool_]:
        """Return one flag for each action, true if it is legal now."""
        mask = np.zeros(self.game.num_distinct_actions(), bool)
        mask[self._state.legal_actions()] = True
        return mask

    def describe_action(self, action: int) -> str:
        """Return the game's own name for an action, which may depend on the state."""
        return self._state.action_to_string(action)

    def state_key(self) -> tuple[int, ...]:
        """Identify the state by its history: in some games, rules look back on that."""
        return tuple(self._state.history())

    def clone_state(self) -> Any:
        return _Position(self._name, self._state), self.np_random.bit_generator.state

    def restore_state(self, state: Any) -> Any:
        match state:
            case (_Position() as position, rng_state) if position.game == self._name:
                self._state, self.np_random.bit_generator.state = position.state, rng_state
                return self._observation()
        raise CloneError(f"This state is from another env: {self._name!r} did not save it.")

    def render(self) -> Any:
        """Return the game's own text."""
        return str(self._state)

    def _after_chance(self, state: Any) -> Any:
        while state.is_chance_node():
            outcomes, chances = zip(*state.chance_outcomes(), strict=True)
            state.apply_action(outcomes[self.np_random.choice(len(chances), p=chances)])
        return state

    def _observation(self) -> NDArray[np.float32]:
        player = self.to_play()
        return np.array([*self._state.observation_tensor(player), player], np.float32)
