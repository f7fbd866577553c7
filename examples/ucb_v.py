"""UCB-V (Audibert, Munos and Szepesvári, 2009): explore where returns have varied.

    ponder train examples/ucb_v.gin

An action with n visits, whose returns have the variance V, scores

    Q + √(2 V E / n) + 3 c b E / n,    where E = ζ ln(visits of its state).
"""

import dataclasses
import math
from typing import ClassVar

import gin
import numpy as np

from ponder.planners import Algorithm


@gin.configurable
@dataclasses.dataclass(frozen=True)
class UCBV(Algorithm):
    """Keeps the variance of each edge's returns, by Welford's method."""

    return_range: float = 1.0  # b: the highest return less the lowest.
    zeta: float = 1.2
    c: float = 1.0

    edge_statistics: ClassVar = {"mean_return": np.float64, "variance": np.float64}

    @staticmethod
    def score(tree, node, edge, params):
        visits = edge.visits + edge.pending  # Passes that wait for their leaves count too.
        if visits == 0:
            return math.inf
        exploration = params.zeta * math.log(node.visits) / visits
        bernstein = math.sqrt(2 * edge.variance * exploration)
        return edge.quality + bernstein + 3 * params.c * params.return_range * exploration

    @staticmethod
    def update(tree, node, edge, return_, params):
        gap = return_ - edge.mean_return
        edge.mean_return += gap / edge.visits
        edge.variance += (gap * (return_ - edge.mean_return) - edge.variance) / edge.visits
