"""Monte Carlo tree search by PUCT, for deterministic and stochastic envs."""

import inspect
from collections.abc import Callable
from typing import Any

import gin
from gymnasium import Space

from ponder.agents.base import Agent, CallbackClasses
from ponder.agents.planning import MCTSAgent
from ponder.agents.policy import PolicyAgent
from ponder.data.signatures import VALUE
from ponder.errors import PonderError, require_callable, require_range
from ponder.models import Model
from ponder.planners import (
    NewLeafRater,
    PolicyValueNewLeafRater,
    QualityNetworkNewLeafRater,
    RolloutNewLeafRater,
    ValueNetworkNewLeafRater,
    puct,
    rate_new_leaves_with_rollouts,
    rate_new_leaves_with_value_network,
)
from ponder.planners.rating_functions import FunctionRater, RatingFunction
from ponder.planners.selection import SelectionRule
from ponder.planners.tree.forest import Settings
from ponder.planners.tree.search import TreePlanner
from ponder.planners.tree.stochastic import stochastic_algorithm

__all__ = [
    "NewLeafRater",
    "PolicyValueNewLeafRater",
    "QualityNetworkNewLeafRater",
    "RolloutNewLeafRater",
    "StochasticMCTSAgent",
    "ValueNetworkNewLeafRater",
    "rate_new_leaves_with_rollouts",
    "rate_new_leaves_with_value_network",
]


@gin.configurable
class StochasticMCTSAgent(MCTSAgent):
    """Estimates expected returns by tree search, and plays the most visited action.

    `agent_info` holds `value` (the quality of that action), `qualities` and
    `action_histogram` (the root's visits, summing to 1).

    Args:
        n_passes: Passes a move. Rating a new root is not one of them.
        new_leaf_rater_class: Makes the `NewLeafRater`. By default, random rollouts.
        rate_new_leaves_fn: In its place, a generator function `(observation, env,
            discount)` that returns one quality for each action.
        graph_mode: Whether equal states share their statistics.
        n_leaves_to_expand: How many leaves a pass adds in a row. Above 1 this is
            Shoot Tree Search.
        selection_rule: Scores actions; see `ponder.planners.selection`.
        root_noise_weight: The share of the root's prior that is Dirichlet noise.
        root_noise_concentration: That noise's alpha.
        temperature: Above 0, moves are drawn in proportion to visits^(1/temperature).
        reuse_subtree: Whether the played child's subtree is kept for the next move.
        max_nodes: Bounds the tree. When it is full, the nodes nearest the root stay.
        model_class: Overrides the choice between the compiled and the cloned model.
    """

    def __init__(
        self,
        n_passes: int = 10,
        discount: float = 0.99,
        new_leaf_rater_class: Callable[[], NewLeafRater] | None = None,
        rate_new_leaves_fn: RatingFunction | None = None,
        graph_mode: bool = False,
        *,
        n_leaves_to_expand: int = 1,
        selection_rule: SelectionRule = puct,
        exploration_weight: float = 1.25,  # MuZero's; assumes qualities in [0, 1].
        root_noise_weight: float = 0.0,
        root_noise_concentration: float = 0.3,
        temperature: float = 0.0,
        reuse_subtree: bool = True,
        max_nodes: int | None = None,
        model_class: type[Model] | None = None,
        action_space: Space[Any] | None = None,
        seed: int | None = None,
        callback_classes: CallbackClasses = (),
    ) -> None:
        require_range("exploration_weight", exploration_weight, 0)
        require_range("root_noise_weight", root_noise_weight, 0, 1)
        require_range("root_noise_concentration", root_noise_concentration, 1e-6)
        require_range("temperature", temperature, 0)
        settings = Settings(
            discount,
            n_leaves_to_expand,
            graph_mode,
            reuse_subtree,
            exploration_weight=exploration_weight,
            root_noise_weight=root_noise_weight,
            root_noise_concentration=root_noise_concentration,
            temperature=temperature,
        )
        planner = TreePlanner(
            stochastic_algorithm(selection_rule),
            _make_rater(new_leaf_rater_class, rate_new_leaves_fn),
            settings,
            n_passes,
            max_nodes=max_nodes,
        )
        super().__init__(planner, model_class, action_space, seed, callback_classes)

    def for_evaluation(self, search: bool = True) -> Agent:
        greedy = self.planner.settings._replace(root_noise_weight=0.0, temperature=0.0)
        self._replan(settings=greedy)
        rater = self.planner.rater
        if search:
            return self
        if isinstance(rater, PolicyValueNewLeafRater | QualityNetworkNewLeafRater):
            return PolicyAgent(
                0.0,
                isinstance(rater, PolicyValueNewLeafRater),
                action_space=self._given_action_space,
            )
        if rater.network_output(n_actions=2) is not VALUE:
            return super().for_evaluation(search)
        self._look_one_step_ahead()
        return self


def _make_rater(
    rater_class: Callable[[], NewLeafRater] | None, function: RatingFunction | None
) -> NewLeafRater:
    if rater_class and function:
        raise PonderError("Give new_leaf_rater_class or rate_new_leaves_fn, not both.")
    if isinstance(rater_class, NewLeafRater):
        raise PonderError(
            "new_leaf_rater_class takes a class, not an instance. Set its arguments "
            "with functools.partial or gin."
        )
    if function:
        require_callable("rate_new_leaves_fn", function)
        return FunctionRater(function)
    require_callable("new_leaf_rater_class", rater_class or RolloutNewLeafRater)
    if inspect.isgeneratorfunction(inspect.unwrap(rater_class or RolloutNewLeafRater)):
        raise PonderError("A rating function goes in rate_new_leaves_fn, not new_leaf_rater_class.")
    return (rater_class or RolloutNewLeafRater)()
