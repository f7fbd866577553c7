"""The built-in games and the OpenSpiel adapter, against OpenSpiel itself."""

import pickle

import numpy as np
import pyspiel
import pytest

from ponder.agents import StochasticMCTSAgent
from ponder.envs import ConnectFour, OpenSpielEnv, TicTacToe
from ponder.envs.cloning.report import describe
from ponder.errors import CloneError, PonderError
from tests.helpers import World, solve


@pytest.mark.parametrize(
    ("env", "name"), [(ConnectFour(), "connect_four"), (TicTacToe(), "tic_tac_toe")]
)
def test_a_thousand_random_games_agree_with_openspiel(env, name):
    game, rng, results = pyspiel.load_game(name), np.random.default_rng(0), set()
    for _ in range(1000):
        state, (observation, _) = game.new_initial_state(), env.reset()
        while not state.is_terminal():
            mover = env.to_play()
            assert mover == state.current_player()
            assert np.flatnonzero(env.action_masks()).tolist() == state.legal_actions()
            rows = [row.replace(".", " ") for row in str(state).split()]
            planes = [[[cell == "xo"[p] for p in (mover, 1 - mover)] for cell in r] for r in rows]
            assert observation.tolist() == planes
            state.apply_action(action := rng.choice(state.legal_actions()))
            observation, reward, terminated, truncated, _ = env.step(action)
            assert (reward, terminated) == (state.returns()[mover], state.is_terminal())
        results.add(state.returns()[0])
    assert results == {-1, 0, 1} and not truncated


def test_openings_are_seeded_and_never_end_the_game():
    env = TicTacToe(max_opening_moves=20)
    starts = [env.reset(seed=seed)[0].tobytes() for seed in (*range(50), 0)]
    assert starts[0] == starts[-1] and len(set(starts)) > 20
    for seed in range(50):
        pieces = env.reset(seed=seed)[0]
        assert env.action_masks().any() and pieces.sum(axis=0).max() < 3


def test_an_illegal_move_is_refused_and_boards_are_drawn():
    env = ConnectFour(render_mode="ansi")
    env.reset()
    for _ in range(6):
        env.step(1)
    with pytest.raises(PonderError, match="action 1 is illegal"):
        env.step(1)
    assert env.render().splitlines()[-3:] == [". O . . . . .", ". X . . . . .", "1 2 3 4 5 6 7"]
    env.render_mode = "rgb_array"
    assert env.render().shape == (288, 336, 3)


@pytest.mark.parametrize("name", ["mancala", "pig(winscore=6,players=2)", "hex(board_size=3)"])
def test_an_openspiel_game_is_played_by_its_own_rules(name):
    env = OpenSpielEnv(name)
    env.reset(seed=0)
    start = pickle.loads(pickle.dumps(env.clone_state()))
    np.testing.assert_equal(env.clone_state(), start)
    moves_twice = False
    for seed in range(3):
        episode = solve(StochasticMCTSAgent(5, seed=seed), env, init_state=start)
        assert env.observation_space.contains(episode.transition_batch.observation[-1])
        assert episode.return_ == env.clone_state()[0].state.returns()[0]
        moves_twice |= not np.diff(episode.transition_batch.agent_info["to_play"]).all()
    assert moves_twice == ("hex" not in name)
    with pytest.raises(CloneError, match="another env"):
        OpenSpielEnv("tic_tac_toe").restore_state(start)


def test_search_proves_that_the_first_player_wins_small_hex():
    episode = solve(StochasticMCTSAgent(5000, 1.0, seed=0), OpenSpielEnv("hex(board_size=3)"))
    assert episode.transition_batch.agent_info["value"][:2].tolist() == [1, -1]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("kuhn_poker", "perfect information"), ("catch", "two players"), ("otello", "'othello'")],
)
def test_other_openspiel_games_are_refused(name, cause):
    with pytest.raises(PonderError, match=cause):
        OpenSpielEnv(name)


def test_a_snapshot_that_forgets_the_mover_is_found_out():
    class Forgetful(World):
        mover = 0

        def to_play(self):
            return self.mover

        def step(self, action):
            self.mover = 1 - self.mover
            return super().step(action)

    assert dict(describe(TicTacToe()))["players"] == "two, through to_play"
    with pytest.raises(CloneError, match="another mover"):
        dict(describe(Forgetful(lambda state, action, rng: (state + 1, 0, state == 2))))
