"""How the kernel gets from the real state to a search's root, and on to the next real state."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ponder._jit import accessor, inlined
from ponder.models.compiled_steps import Steps, copy_row
from ponder.models.learned_steps import Stepping, is_finite
from ponder.planners.tree.fused.task import BAD_ENV, FINE, STRAY_LABEL, Work, World


class Rooting(NamedTuple):
    """Functions for the kernel, in which `work.real` is the real state.

    Attributes:
        imagined: `(world, work)` gives the world that the search steps in.
        enter: `(world, work, given_mask)` fills `work.state` and `work.mask`, and gives a fault.
        take: The real step, as in `Steps`.
    """

    imagined: Callable[..., World]
    enter: Callable[..., int]
    take: Callable[..., tuple[float, bool]]


@functools.cache
def in_the_env(steps: Steps) -> Rooting:
    """Search in the env's own dynamics."""
    fill_mask = steps.fill_mask

    @inlined
    def enter(world: World, work: Work, given_mask: Any) -> int:
        copy_row(work.real, work.state)
        fill_mask(work.state, world.params, work.mask)
        return FINE

    return Rooting(_same_world, enter, steps.take)


@functools.cache
def through_observations(env: Steps, represent: Callable[..., bool]) -> Rooting:
    """Search in a learned model, from what a compiled env shows."""
    fill_mask, observe = env.fill_mask, env.observe

    @inlined
    def enter(world: World, work: Work, given_mask: Any) -> int:
        fill_mask(work.real, world.params, work.mask)
        for index in range(len(work.seen)):
            work.seen[index] = 0
        observe(work.real, world.params, work.seen)
        if not represent(world.learned.representation, work.seen, work.activations, work.state):
            return STRAY_LABEL
        return FINE if is_finite(work.state) else BAD_ENV

    return Rooting(_learned_world, enter, env.take)


@accessor
def _same_world(world: World, work: Work) -> World:
    return world


@accessor
def _learned_world(world: World, work: Work) -> World:
    """Lend a learned model this thread's scratch arrays."""
    params = Stepping(world.learned.dynamics, work.activations, work.n_model_rows)
    return World(params, (), world.box, world.network, world.counts)


@inlined
def _enter_given(world: World, work: Work, given_mask: Any) -> int:
    copy_row(work.real, work.state)
    for action in range(len(work.mask)):
        work.mask[action] = action >= len(given_mask) or given_mask[action]  # A box has one flag.
    return FINE


@inlined
def _stop(state: Any, number: int, point: Any, params: Any, stream: Any) -> tuple[float, bool]:
    return 0.0, True


# One search in a learned model, from a root that is already in its form.
AS_GIVEN = Rooting(_learned_world, _enter_given, _stop)
