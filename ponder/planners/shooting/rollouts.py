"""The rollouts that every kind of shooting rates its candidates by."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ponder.data import nested
from ponder.data.outputs import read_output
from ponder.data.requests import Coroutine
from ponder.data.signatures import VALUE
from ponder.models.base import Floats, Ints, Model, Policy, Positions, Seeds

# From a batch of observations and their envs' indices to values, [n].
ValueFunction = Callable[[Any, Ints], Coroutine[Floats]]


def rollout_returns(
    model: Model,
    roots: Positions,
    plans: Any,
    length: int,
    discount: float,
    seeds: Seeds,
    policy: Policy | None = None,
    value_of: ValueFunction | None = None,
) -> Coroutine[Floats]:
    """Return [n_roots, n_each] for `plans` of shape [n_roots, n_each, n_planned, ...].

    `value_of` adds the worth of the state where a rollout is cut short.
    """
    n_roots, n_each, *plan_shape = plans.shape
    rows = np.arange(n_roots).repeat(n_each)
    flat = np.ascontiguousarray(plans).reshape(len(rows), *plan_shape)
    returns, weights, observations = yield from model.roll_out(
        roots, rows, flat, length, discount, seeds, policy, observe=value_of is not None
    )
    if value_of and (alive := weights != 0).any():
        values = yield from value_of(
            nested.take(observations, alive), roots.env_indices[rows[alive]]
        )
        returns[alive] += weights[alive] * values
    return returns.reshape(n_roots, n_each)


def network_values(observations: Any, env_indices: Ints) -> Coroutine[Floats]:
    """Ask a network whose one output is a value."""
    return read_output((yield observations), VALUE, env_indices)[:, 0]
