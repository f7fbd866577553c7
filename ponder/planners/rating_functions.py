"""Rating leaves with a plain function `(observation, env, discount)`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import gin
import numpy as np

from ponder.data import nested
from ponder.data.actions import DiscreteActions
from ponder.data.episodes import as_reward
from ponder.data.observations import ObservationStacker
from ponder.data.outputs import read_output
from ponder.data.requests import Coroutine, gather, returning
from ponder.data.signatures import VALUE, TensorSignature
from ponder.envs.layers import layers_of, turn_reader
from ponder.envs.masks import MaskReader, legal_actions
from ponder.envs.model_env import checked_step
from ponder.errors import PonderError
from ponder.models.base import Floats, Model, Positions, Seeds, errors_of, straight_rollout
from ponder.planners.raters import LeafValueRater, NewLeafRater, Ratings

RatingFunction = Callable[[Any, Any, float], Coroutine[Any]]


@gin.configurable
def rate_new_leaves_with_rollouts(
    observation: Any,
    env: Any,
    discount: float,
    rollout_time_limit: int = 100,
    *,
    seed: int | None = None,
) -> Coroutine[Floats]:
    """Rate each action by one random rollout that begins with it.

    An agent passes a `seed` from its own stream. Without one, it is drawn from the env.
    """
    if seed is None:
        seed = int(env.np_random.integers(2**63))
    actions = DiscreteActions(env.action_space)
    rng = np.random.default_rng(seed)
    qualities = np.zeros(actions.n)
    leaf, masks, to_play = env.clone_state(), MaskReader(layers_of(env), actions), turn_reader(env)

    def take(chosen: list[int], action: int) -> tuple[float, bool, bool]:
        """Step, and choose the next action. The rollout is the list of those chosen so far."""
        _, reward, terminated, truncated, _ = checked_step(env, actions.decode(action))
        # Seeded runs depend on this power, which rounds unlike the loop's running product.
        reward = as_reward(reward) * discount ** (len(chosen) - 1)
        if not (terminated or truncated):
            legal = range(actions.n) if (mask := masks.current()) is None else mask.nonzero()[0]
            chosen.append(int(legal[rng.integers(len(legal))]) if len(legal) else -1)
        return reward, terminated, truncated

    play = straight_rollout(
        lambda chosen, plan, depth: chosen[depth], take, lambda _: to_play() if to_play else 0
    )
    for first in np.flatnonzero(masks.legal()).tolist():
        qualities[first], _ = play([first], None, rollout_time_limit, 1.0)
        env.restore_state(leaf)
    return (yield from returning(qualities))


@gin.configurable
def rate_new_leaves_with_value_network(
    observation: Any, env: Any, discount: float
) -> Coroutine[Floats]:
    """Rate each action by its reward plus the discounted value of its child."""
    actions = DiscreteActions(env.action_space)
    stacker = ObservationStacker(getattr(env, "observation_space", None))
    qualities = np.zeros(actions.n)
    children, sides = {}, []
    leaf, to_play = env.clone_state(), turn_reader(env) or (lambda: 0)
    mover = to_play()
    for action in np.flatnonzero(legal_actions(env, actions)).tolist():
        child, reward, terminated, _, _ = checked_step(env, actions.decode(action))
        qualities[action] = as_reward(reward)
        if not terminated:
            children[action] = stacker.copy(child)
            sides.append(1 if to_play() == mover else -1)
        env.restore_state(leaf)
    if children:
        output = yield stacker.stack(list(children.values()))
        values = read_output(output, VALUE, np.zeros(len(children), np.int64))
        qualities[list(children)] += discount * values[:, 0] * sides
    return qualities


@dataclasses.dataclass(frozen=True, eq=False)
class FunctionRater(NewLeafRater):
    """Calls a rating function with the env at each leaf, and merges its requests."""

    function: RatingFunction

    def network_output(self, n_actions: int) -> Any:
        return None if self._is(rate_new_leaves_with_rollouts) else VALUE

    def rate(
        self, leaves: Positions, model: Model, discount: float, seeds: Seeds
    ) -> Coroutine[Ratings]:
        # A round brings at most one leaf from each tree, so no two share an env.
        coroutines = [
            self._rate_one(leaves.take([row]), model, discount, seed)
            for row, seed in enumerate(seeds.tolist())
        ]
        return Ratings(qualities=np.concatenate((yield from gather(coroutines))))

    def _rate_one(
        self, leaf: Positions, model: Model, discount: float, seed: int
    ) -> Coroutine[Floats]:
        shape = leaf.masks.shape
        with errors_of(leaf.env_indices[0]):
            if model.steps_left(leaf)[0] == 0:
                if self._is(rate_new_leaves_with_rollouts):
                    return np.zeros(shape)
                if self._is(rate_new_leaves_with_value_network):
                    ratings = yield from LeafValueRater().rate(
                        leaf, model, discount, np.empty(0, np.uint64)
                    )
                    return np.full(shape, ratings.values)
            observation = nested.take(leaf.observations, 0)
            function: Any = self.function
            if self._is(rate_new_leaves_with_rollouts):
                function = functools.partial(function, seed=seed)
            coroutine = function(observation, model.lend(leaf, 0, seed), discount)
            if not inspect.isgenerator(coroutine):
                raise PonderError(
                    "rate_new_leaves_fn must be a generator function. If it needs no "
                    "network, put a bare `yield` after its `return`."
                )
            qualities = np.array((yield from coroutine), np.float64).reshape(1, -1)
            if qualities.shape == shape:
                qualities[~leaf.masks] = 0.0
            signature = TensorSignature(shape[1:])
            return read_output(qualities, signature, leaf.env_indices, "rate_new_leaves_fn")

    def _is(self, built_in: RatingFunction) -> bool:
        function = inspect.unwrap(self.function)
        while isinstance(function, functools.partial):
            function = inspect.unwrap(function.func)
        return function is inspect.unwrap(built_in)
