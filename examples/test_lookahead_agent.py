"""Unit tests that need no real network. Run them with: pytest examples"""

from lookahead_agent import LookaheadAgent

from ponder import testing


def test_takes_the_larger_reward():
    env = testing.TabularEnv(0, 2, {0: {0: (1, 0.2, True), 1: (2, 0.7, True)}})
    episode = testing.run_with_dummy_network(LookaheadAgent().solve(env))
    assert episode.transition_batch.action.tolist() == [1]
    assert episode.return_ == 0.7
