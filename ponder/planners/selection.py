"""Selection rules: a search takes the action that scores highest.

A rule is a plain function that Numba can compile. It is given:

- `quality`: the action's value, scaled to [0, 1] over the tree. An action that has
  been neither tried nor rated gets 1: rated low, it would never be tried at all.
- `prior`: its probability under the policy, or 1 / n_legal without one.
- `visits`: how often it has been taken here.
- `parent_visits`: how often its state has been reached, which is at least 1.
- `exploration_weight`: the agent's argument.
"""

import math
from collections.abc import Callable

import gin

SelectionRule = Callable[[float, float, int, int, float], float]


@gin.register
def puct(
    quality: float, prior: float, visits: int, parent_visits: int, exploration_weight: float
) -> float:
    """The rule of AlphaZero (Silver et al., 2018)."""
    return quality + exploration_weight * prior * math.sqrt(parent_visits) / (1 + visits)


@gin.register
def uct(
    quality: float, prior: float, visits: int, parent_visits: int, exploration_weight: float
) -> float:
    """The rule of Kocsis and Szepesvári (2006). It tries every action once first."""
    if visits == 0:
        return math.inf
    return quality + exploration_weight * math.sqrt(math.log(parent_visits) / visits)
