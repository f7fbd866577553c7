"""Planners: coroutines from a batch of root states to decisions."""

from ponder.planners.raters import (
    NewLeafRater,
    PolicyValueNewLeafRater,
    QualityNetworkNewLeafRater,
    Ratings,
    RolloutNewLeafRater,
    ValueNetworkNewLeafRater,
)
from ponder.planners.rating_functions import (
    rate_new_leaves_with_rollouts,
    rate_new_leaves_with_value_network,
)
from ponder.planners.selection import puct, uct
from ponder.planners.shooting.random_shooting import maximum, mean
from ponder.planners.tree.view import EdgeView, NodeView, OutcomeView, TreeView

__all__ = [
    "EdgeView",
    "NewLeafRater",
    "NodeView",
    "OutcomeView",
    "PolicyValueNewLeafRater",
    "QualityNetworkNewLeafRater",
    "Ratings",
    "RolloutNewLeafRater",
    "TreeView",
    "ValueNetworkNewLeafRater",
    "maximum",
    "mean",
    "puct",
    "rate_new_leaves_with_rollouts",
    "rate_new_leaves_with_value_network",
    "uct",
]
