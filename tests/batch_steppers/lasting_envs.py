"""Envs whose wrappers carry state between episodes. Workers import this module."""

import gin
import gymnasium
from gymnasium.wrappers import NormalizeObservation, NormalizeReward

from ponder.envs import cloneable
from tests.remote_helpers import Saboteur


class Novelty(gymnasium.Wrapper):
    """Pays a bonus that falls with the visits to a cell, over all episodes."""

    def __init__(self, env):
        super().__init__(env)
        self.visits = {}

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        cell = int(action), bool(observation[2] > 0)
        self.visits[cell] = self.visits.get(cell, 0) + 1
        return observation, reward + 1 / self.visits[cell], *rest

    def get_lasting_state(self):
        return self.visits

    def set_lasting_state(self, state):
        self.visits = state


@gin.configurable
def normalised_pole(order="order"):
    return cloneable(NormalizeObservation(NormalizeReward(Novelty(Saboteur(order)))))
