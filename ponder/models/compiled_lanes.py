"""Rollouts of a `CompiledEnv` with a `Box` of actions, stepped side by side in vector lanes.

A block of rollouts keeps each number of its states in a row of its own. One step of all of them
is then a loop that LLVM can vectorise, if the dynamics allow. Vectorised or not, each rollout gets
the bits that `straight_rollout` would give it.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from ponder._jit import kernel
from ponder._jit.vectorising import call_vectorisable, local_array, prefer_wide_vectors
from ponder.envs.compiled import CompiledEnv, dynamics_of
from ponder.models.base import Ints, Seeds
from ponder.models.compiled_steps import Choosing, has_nan
from ponder.streams import fill_point, new_seed

N_LANES = 64
# The most numbers in a state or an action. Longer ones do not stay in registers.
MAX_SIZE = 32


@functools.cache
def lanes_kernel_of(
    env_class: type[CompiledEnv], state_size: int, action_size: int
) -> Callable[..., int]:
    """Compile a kernel like `BatchKernels.roll_out`, for states and actions of these sizes."""
    transition, observe, _, player_to_move = dynamics_of(env_class)
    states_size, points_size = state_size * N_LANES, action_size * N_LANES

    @kernel
    def roll_out(
        params: Any,
        starts: NDArray[Any],
        lengths: Ints,
        plans: NDArray[Any],
        discount: float,
        seeds: Seeds,
        step_stream: Seeds,
        choosing: Choosing,
        *result: Any,
    ) -> int:
        prefer_wide_vectors()
        returns, weights, observations = result
        # Of the block: [state_size, N_LANES] and [action_size, N_LANES], flat, and [N_LANES].
        states, points = local_array(starts, states_size), local_array(choosing.point, points_size)
        totals, factors = local_array(returns, N_LANES), local_array(weights, N_LANES)
        ends, streams = local_array(lengths, N_LANES), local_array(seeds, N_LANES)
        # Of one lane.
        state, point = local_array(starts, state_size), local_array(choosing.point, action_size)
        stream, own_stream = local_array(seeds, 1), local_array(seeds, 1)

        for first in range(0, len(starts), N_LANES):
            n_lanes = min(N_LANES, len(starts) - first)
            for lane in range(n_lanes):
                for index in range(state_size):
                    states[index * N_LANES + lane] = starts[first + lane, index]
                totals[lane], factors[lane] = 0.0, 1.0
                ends[lane], streams[lane] = lengths[first + lane], seeds[first + lane]
            for lane in range(n_lanes, N_LANES):
                ends[lane] = 0

            depth, n_going = 0, n_lanes
            while n_going:
                if depth < plans.shape[1]:
                    block = plans[first : first + n_lanes]
                    for lane in range(n_lanes):
                        for index in range(action_size):
                            points[index * N_LANES + lane] = block[lane, depth, index]
                else:
                    for lane in range(n_lanes):
                        fill_point(
                            streams[lane : lane + 1], choosing.low, choosing.high, choosing.point
                        )
                        for index in range(action_size):
                            points[index * N_LANES + lane] = choosing.point[index]
                n_going = 0
                for lane in range((n_lanes + 7) & -8):
                    if depth < ends[lane]:
                        for index in range(state_size):
                            state[index] = states[index * N_LANES + lane]
                        for index in range(action_size):
                            point[index] = points[index * N_LANES + lane]
                        stream[0] = streams[lane]
                        own_stream[0] = new_seed(stream)
                        streams[lane] = stream[0]
                        mover = player_to_move(state, params)
                        reward, terminated = call_vectorisable(
                            transition, (state, point, params, own_stream)
                        )
                        for index in range(state_size):
                            states[index * N_LANES + lane] = state[index]
                        totals[lane] += factors[lane] * reward
                        if terminated:
                            factors[lane], ends[lane] = 0.0, 0
                        else:
                            turn = discount if player_to_move(state, params) == mover else -discount
                            factors[lane] *= turn
                        n_going += depth + 1 < ends[lane]
                depth += 1

            for lane in range(n_lanes):
                row = first + lane
                last = starts[row]
                for index in range(state_size):
                    last[index] = states[index * N_LANES + lane]
                returns[row], weights[row] = totals[lane], factors[lane]
                if len(observations):
                    observe(last, params, observations[row : row + 1].reshape(-1))
                if has_nan(last) or not math.isfinite(returns[row]):
                    return row
        return -1

    return roll_out
