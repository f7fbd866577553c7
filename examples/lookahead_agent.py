"""An agent of your own. Train it with: ponder train examples/lookahead.gin"""

import gin
import numpy as np

from ponder.agents import OnlineAgent
from ponder.data import NetworkSignature, TensorSignature, space_signature


@gin.configurable
class LookaheadAgent(OnlineAgent):
    """Tries each action once in a deterministic env, and plays the best-looking one."""

    def __init__(self, discount=0.99, **kwargs):
        super().__init__(**kwargs)
        self.discount = discount

    def network_signature(self, observation_space, action_space):
        return NetworkSignature(space_signature(observation_space), TensorSignature((1,)))

    def act(self, observation):
        state, steps = self.env.clone_state(), []
        for action in range(self.action_space.n):
            steps.append(self.env.step(action)[:3])
            self.env.restore_state(state)
        children, rewards, ended = map(np.array, zip(*steps, strict=True))
        values = yield children
        qualities = rewards + self.discount * values[:, 0] * ~ended
        best = np.flatnonzero(qualities == qualities.max())
        return int(self.rng.choice(best)), {"value": qualities.max()}
