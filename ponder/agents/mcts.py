"""What the tree-search agents share."""

import inspect
from collections.abc import Callable

from ponder.agents.base import Agent
from ponder.agents.planning import ModelClass, PlanningAgent
from ponder.data.signatures import VALUE
from ponder.errors import PonderError, require_callable
from ponder.models.learned import is_learned
from ponder.planners import NewLeafRater, PolicyValueNewLeafRater, QualityNetworkNewLeafRater
from ponder.planners.rating_functions import FunctionRater, RatingFunction
from ponder.planners.tree.planner import TreePlanner
from ponder.planners.tree.search import TreeSearch
from ponder.planners.tree.view import TreeView

RaterClass = Callable[[], NewLeafRater]


class MCTSAgent(PlanningAgent):
    """A planning agent that grows a tree."""

    planner: TreePlanner

    @property
    def last_tree(self) -> TreeView | None:
        """A read-only copy of the latest search, or None before the first."""
        if self._group is None or self._needs_seed:
            return None
        assert isinstance(self._group.search, TreeSearch)
        return self._group.search.view(self._seat)

    def for_evaluation(self, search: bool = True) -> Agent:
        greedy = self.planner.settings._replace(
            epsilon=0, root_noise_weight=0, temperature=0, noise_scale=0
        )
        self._replan(settings=greedy)
        rater = self.planner.rater
        if search:
            return self
        if isinstance(rater, PolicyValueNewLeafRater | QualityNetworkNewLeafRater):
            return self._policy_agent(with_value=isinstance(rater, PolicyValueNewLeafRater))
        if rater.network_output(n_actions=2) != VALUE:
            return super().for_evaluation(search)
        # A value network alone can act only by comparing the root's children.
        self.planner = self.planner.one_step_ahead()
        return self


def make_rater(
    rater_class: RaterClass | None,
    function: RatingFunction | None,
    default: RaterClass,
    model_class: ModelClass | None,
) -> NewLeafRater:
    """Make the rater that an agent's arguments ask for."""
    if rater_class and function:
        raise PonderError("Give new_leaf_rater_class or rate_new_leaves_fn, not both.")
    if isinstance(rater_class, NewLeafRater):
        raise PonderError(
            "new_leaf_rater_class takes a class, not an instance. Set its arguments "
            "with functools.partial or gin."
        )
    if function:
        require_callable("rate_new_leaves_fn", function)
        if is_learned(model_class):
            raise PonderError(
                "A learned model has no env to pass to rate_new_leaves_fn. Use "
                "new_leaf_rater_class."
            )
        return FunctionRater(function)
    require_callable("new_leaf_rater_class", rater_class := rater_class or default)
    if inspect.isgeneratorfunction(inspect.unwrap(rater_class)):
        raise PonderError("A rating function goes in rate_new_leaves_fn, not new_leaf_rater_class.")
    if not isinstance(rater := rater_class(), NewLeafRater):
        raise PonderError(
            f"new_leaf_rater_class must make a NewLeafRater, not a {type(rater).__name__}."
        )
    return rater
