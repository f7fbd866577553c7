"""Searching stored states again with newer networks, for fresher targets."""

from typing import Any

import numpy as np

from ponder.agents.planning import MoveRequest, PlanningAgent, PlanningGroup
from ponder.data import LatentSignature, nested
from ponder.data.nested import Nest
from ponder.data.requests import result_of
from ponder.errors import PonderError
from ponder.models.learned import StandInEnv
from ponder.networks import Network

MAX_ROOTS = 256


class Reanalyser:
    """Plans as `agent` does, from observations alone, which only a learned model can."""

    def __init__(self, agent: Any, signature: LatentSignature) -> None:
        if not isinstance(agent, PlanningAgent):
            raise PonderError(f"Reanalysis needs an agent that plans, not {type(agent).__name__}.")
        agent.callbacks = []
        spaces = signature.observation_space, signature.action_space
        self._group = PlanningGroup(
            [agent] * MAX_ROOTS, [StandInEnv(*spaces) for _ in range(MAX_ROOTS)]
        )
        self._mask_shape = signature.actions.shape

    def search(
        self, observations: Nest, masks: np.ndarray, seeds: np.ndarray, *networks: Network
    ) -> dict[str, np.ndarray]:
        """Return the stacked `agent_info` of up to MAX_ROOTS states, given both networks."""
        group, requests = self._group, []
        for index, seed in enumerate(seeds.tolist()):
            group.envs[index].mask = masks[index].reshape(self._mask_shape)
            group.search.begin_episode(index, seed)
            requests.append(MoveRequest(group, index, nested.take(observations, index)))
        moves = result_of(group.plan(requests), *networks)
        return nested.stack([agent_info for _, agent_info in moves])
