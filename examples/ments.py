"""MENTS (Xiao, Huang, Mei, Schuurmans and Müller, 2019): search with a soft backup.

A state is worth V = τ ln Σ exp(Q / τ). A pass draws each action from the softmax of Q / τ, mixed
with a uniform share that falls as the state's visits N grow (the paper's E2W):

    λ = ε × n_actions / ln(N + 1).
"""

import dataclasses
import math
from typing import ClassVar

import gin
import numpy as np

from ponder import streams
from ponder.planners import Algorithm, edge_range


@gin.configurable
@dataclasses.dataclass(frozen=True)
class MENTS(Algorithm):
    """An untried action has a quality of 0, unless the rater gave it one."""

    temperature: float = 0.1  # τ, in the unit of the reward.
    epsilon: float = 0.1

    edge_statistics: ClassVar = {"softmax": np.float64}

    @staticmethod
    def choose(tree, node, params):
        uniform_share = 1.0
        if node.visits > 1:  # Its rating counts as a visit, so this is N + 1.
            uniform_share = min(params.epsilon * node.n_edges / math.log(node.visits), 1.0)
        remaining = streams.uniform(tree.stream)
        for index in edge_range(node):
            softmax = tree.edges[index].softmax
            remaining -= (1 - uniform_share) * softmax + uniform_share / node.n_edges
            if remaining < 0:
                return index
        return node.first_edge  # The shares fell short of 1 by rounding.

    @staticmethod
    def update(tree, node, edge, return_, params):
        best, total = -math.inf, 0.0
        for index in edge_range(node):
            best = max(best, tree.edges[index].quality)
        for index in edge_range(node):
            other = tree.edges[index]
            other.softmax = math.exp((other.quality - best) / params.temperature)
            total += other.softmax
        for index in edge_range(node):
            tree.edges[index].softmax /= total
        node.value = best + params.temperature * math.log(total)

    @staticmethod
    def decide(tree, qualities, histogram, params):
        """Play the best action that was tried, and report the softmax as the policy."""
        root, best = tree.nodes[tree.header.root], -1
        for index in edge_range(root):
            edge = tree.edges[index]
            histogram[edge.action] = edge.softmax
            if edge.visits and (best < 0 or edge.quality > tree.edges[best].quality):
                best = index
        return best, root.value
