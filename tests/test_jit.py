import numpy as np
import pytest

from ponder import streams
from ponder._notice import NOTICE
from tests.helpers import run_python

MAIN = """
import helper
from ponder._jit import kernel

def around(inner):
    @kernel
    def outer(x):
        return inner(x) + helper.shift(x)
    return outer

first, second = around(helper.shift), around(helper.double)
print(first(1), second(1), sum(first.stats.cache_hits.values()))
"""
HELPER = """
import numba
from constants import STEP

@numba.njit
def shift(x):
    return x + STEP

@numba.njit
def double(x):
    return {factor} * x
"""


def test_the_cache_hits_until_anything_reachable_changes(tmp_path):
    (tmp_path / "main.py").write_text(MAIN)

    def run(step, factor):
        (tmp_path / "constants.py").write_text(f"STEP = {step}")
        (tmp_path / "helper.py").write_text(HELPER.format(factor=factor))
        return run_python("-B", "main.py").split()

    assert run(10, 2) == ["22", "13", "0"]
    assert run(10, 2) == ["22", "13", "1"]
    assert run(10, 3) == ["22", "14", "1"]
    assert run(20, 3) == ["42", "24", "0"]


def test_streams_give_splitmix64s_published_sequence():
    stream = np.array([1234567], np.uint64)
    assert streams.new_seed(stream) == 6457827717110365317
    assert streams.new_seed(stream) == 3203168211198807973


@pytest.mark.parametrize(
    ("draw", "mean", "variance"),
    [
        (streams.uniform, 0.5, 1 / 12),
        (streams.normal, 0, 1),
        (lambda stream: streams.integer(stream, 3), 1, 2 / 3),
        (lambda stream: streams.gamma(stream, 0.3), 0.3, 0.3),
        (lambda stream: streams.gamma(stream, 2.0), 2, 2),
    ],
)
def test_distributions_have_the_right_moments(draw, mean, variance):
    stream = np.zeros(1, np.uint64)
    samples = [draw(stream) for _ in range(40_000)]
    assert np.mean(samples) == pytest.approx(mean, abs=0.02)
    assert np.var(samples) == pytest.approx(variance, rel=0.07)


def test_compiling_is_announced_once_and_only_when_it_happens(tmp_path):
    (tmp_path / "main.py").write_text(
        """if True:
        import sys
        from ponder._jit import kernel
        from ponder._notice import announcing_compilation

        def twice(x):
            return 2 * x

        sys.stderr = sys.stdout
        with announcing_compilation():
            print(kernel(twice)(1), kernel(twice)(1.5))
        """
    )
    assert run_python("main.py").splitlines() == [NOTICE, "2 3.0"]
    assert run_python("main.py").splitlines() == ["2 3.0"]
