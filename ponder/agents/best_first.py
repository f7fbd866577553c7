"""Policy-guided search for a goal, in a deterministic env."""

import math
from typing import Any

import gin
from gymnasium import Space

from ponder.agents.base import CallbackClasses
from ponder.agents.mcts import MCTSAgent, RaterClass, make_rater
from ponder.agents.planning import ModelClass
from ponder.errors import require_range
from ponder.planners import PolicyValueNewLeafRater
from ponder.planners.base import require_budget
from ponder.planners.tree.best_first import BEST_FIRST
from ponder.planners.tree.following import LinePlanner
from ponder.planners.tree.forest import Settings


@gin.configurable
class BestFirstAgent(MCTSAgent):
    """Levin tree search: it searches until it finds a goal, and then plays the whole line.

    Failing that, it plays the line with the highest return, as the network estimates it.
    `agent_info` holds `value`, a one-hot `action_histogram`, and `expansions`: how many states
    the move's search met, which is 0 along a line. `last_tree` is None there too.

    Args:
        n_expansions: The most states that one search meets, the root included. Each costs one row
            of the network.
        new_leaf_rater_class: By default, `PolicyValueNewLeafRater`.
        value_weight: Makes states of high value cheaper. At 0, only the policy guides.
        uniform_share: The share of the policy that is spread evenly, so that it rules out nothing.
        goal_reward: A goal is a step that terminates with more reward than this.
        max_searches: How many searches an episode may take, or None. After them it acts at random.
        model_class: What to plan in. By default, the env itself, compiled or cloned.
    """

    def __init__(
        self,
        n_expansions: int = 1000,
        discount: float = 0.99,
        new_leaf_rater_class: RaterClass | None = None,
        *,
        value_weight: float = 0.0,
        uniform_share: float = 0.01,
        goal_reward: float = 0.0,
        max_searches: int | None = None,
        model_class: ModelClass | None = None,
        action_space: Space[Any] | None = None,
        seed: int | None = None,
        callback_classes: CallbackClasses = (),
    ) -> None:
        require_budget("n_expansions", n_expansions, minimum=2)
        require_range("value_weight", value_weight, 0)
        require_range("uniform_share", uniform_share, 0, 1)
        require_range("goal_reward", goal_reward, -math.inf)
        settings = Settings(
            discount,
            n_leaves_to_expand=1,
            graph_mode=True,
            reuse_subtree=False,
            uniform_share=uniform_share,
            value_weight=value_weight,
            goal_reward=goal_reward,
        )
        rater = make_rater(new_leaf_rater_class, None, PolicyValueNewLeafRater, model_class)
        planner = LinePlanner(
            BEST_FIRST, rater, settings, n_expansions - 1, max_searches=max_searches
        )
        super().__init__(planner, model_class, action_space, seed, callback_classes)
