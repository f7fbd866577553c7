"""Normal noise for action sequences. With cheap dynamics, drawing it is much of a move's time."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ponder._jit import inlined, kernel
from ponder._jit.vectorising import local_array, prefer_wide_vectors

Singles = NDArray[np.float32]
Wide = tuple[np.uint64, np.uint64]  # The high and low halves of 128 bits.

# NumPy's PCG64 (O'Neill, 2014) steps its state to `state * _MULTIPLIER + increment`.
_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645
_N_LANES = 128
# `_N_LANES` such steps are one, with this multiplier, and the increment times this factor.
_LEAP_MULTIPLIER = pow(_MULTIPLIER, _N_LANES, 2**128)
_LEAP_FACTOR = sum(pow(_MULTIPLIER, power, 2**128) for power in range(_N_LANES))


def coloured_noise(
    rng: np.random.Generator, shape: tuple[int, int, int], beta: float, space: Singles | None = None
) -> Any:
    """Draw standard normals whose power along axis 1 falls as 1 / frequency^beta.

    Args:
        space: A flat array, longer than the result, that may be overwritten and hold it.
    """
    size = math.prod(shape)
    pairs = (np.empty(size + 1, np.float32) if space is None else space)[: size + size % 2]
    _fill_normals(rng, pairs)
    white = pairs[:size].reshape(shape)
    if not beta or (length := shape[1]) == 1:
        return white
    gains = np.maximum(np.abs(np.fft.fftfreq(length)), 1 / length) ** (-beta / 2)
    gains = (gains / np.sqrt(np.mean(gains**2)))[: length // 2 + 1, None].astype(np.float32)
    return np.fft.irfft(np.fft.rfft(white, axis=1) * gains, length, axis=1)


def _fill_normals(rng: np.random.Generator, pairs: Singles) -> None:
    """Box and Muller's method, in place, with NumPy's vector logarithm and sines."""
    fill_uniforms(rng, pairs)
    radii, angles = pairs.reshape(2, -1)
    np.log(np.subtract(1, radii, out=radii), out=radii)
    angles *= np.float32(2 * np.pi)
    _to_cartesian(radii, np.cos(angles), np.sin(angles, out=angles))


@kernel
def _to_cartesian(logs: Singles, cosines: Singles, sines: Singles) -> None:
    """Overwrite `logs` and `sines` with the two coordinates."""
    for index in range(len(logs)):
        radius = np.sqrt(np.float32(-2) * logs[index])
        logs[index] = radius * cosines[index]
        sines[index] *= radius


def fill_uniforms(rng: np.random.Generator, pairs: Singles) -> None:
    """Draw an even number of floats as a PCG64's `rng.random` would, several times as fast."""
    generator: Any = rng.bit_generator
    state, increment = generator.state["state"].values()
    numbers = state, _MULTIPLIER, increment, _LEAP_MULTIPLIER, increment * _LEAP_FACTOR
    halves = np.array([divmod(number % 2**128, 2**64) for number in numbers], np.uint64)
    _fill_uniforms(halves, pairs)
    generator.advance(len(pairs) // 2)


@kernel
def _fill_uniforms(numbers: NDArray[np.uint64], pairs: Singles) -> None:
    """Give each lane one of the next states, and let them all leap on, so that none waits."""
    prefer_wide_vectors()
    state, multiplier, increment = _wide(numbers, 0), _wide(numbers, 1), _wide(numbers, 2)
    highs, lows = local_array(numbers, _N_LANES), local_array(numbers, _N_LANES)
    for lane in range(_N_LANES):
        state = _multiply_add(state, multiplier, increment)
        highs[lane], lows[lane] = state
    multiplier, increment = _wide(numbers, 3), _wide(numbers, 4)
    for start in range(0, len(pairs), 2 * _N_LANES):
        row = pairs[start : start + 2 * _N_LANES]
        for lane in range(len(row) // 2):
            high, low = highs[lane], lows[lane]
            bits, turn = high ^ low, high >> np.uint64(58)
            word = (bits >> turn) | (bits << ((np.uint64(64) - turn) & np.uint64(63)))
            row[2 * lane], row[2 * lane + 1] = _uniform(word), _uniform(word >> np.uint64(32))
            highs[lane], lows[lane] = _multiply_add((high, low), multiplier, increment)


@inlined
def _wide(numbers: NDArray[np.uint64], index: int) -> Wide:
    return numbers[index, 0], numbers[index, 1]


@inlined
def _uniform(word: np.uint64) -> np.float32:
    """Use the top 24 of the low 32 bits."""
    return np.float32(np.int32((word >> np.uint64(8)) & np.uint64(2**24 - 1))) * np.float32(
        2.0**-24
    )


@inlined
def _multiply_add(a: Wide, b: Wide, c: Wide) -> Wide:
    """Return `a * b + c` modulo 2^128. Vectors have a full product only of 32 bits by 32."""
    half, mask = np.uint64(32), np.uint64(2**32 - 1)
    a1, a0, b1, b0 = a[1] >> half, a[1] & mask, b[1] >> half, b[1] & mask
    bottom = a0 * b0 + (c[1] & mask)
    middle = a1 * b0 + (bottom >> half) + (c[1] >> half)
    other = a0 * b1 + (middle & mask)
    carried = a1 * b1 + (middle >> half) + (other >> half)
    return a[0] * b[1] + a[1] * b[0] + c[0] + carried, (other << half) | (bottom & mask)
