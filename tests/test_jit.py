import copy
import sys
import types

import numpy as np
import pytest
from numba.core import imputils
from numba.core.registry import cpu_target
from numba.core.typing import templates

from ponder import streams
from ponder._jit import FirstUnchecked, kernel
from ponder._jit.hints import rarely
from ponder._jit.reach import _extensions, digest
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


PRELUDE = """
import collections, dataclasses, enum, functools, math, operator, types, typing
import numba, numpy as np
from numba.extending import intrinsic, lower_builtin, overload, overload_method, register_jitable
from numba.experimental import jitclass

def module(**names):
    made = types.ModuleType("settings")
    vars(made).update(names)
    return made

def g(x): ...
"""
OVERLOAD = "\n@overload(g)\ndef _(x):\n k = {}\n return lambda x: k\ndef f(x): return g(x)"
# Each source defines `f`, and means something else once the first text for @@ becomes the second.
EDITS = {
    "enum": ("class E(enum.IntEnum): A = @@\ndef f(x): return x == E.A", "0", "2"),
    "enum member": ("M = enum.Enum('E', 'A B').@@\ndef f(x): return M.value", "A", "B"),
    "bytes": ("B = b'@@'\ndef f(x): return B[x]", "ab", "ba"),
    "set": ("def f(x): return x in {1, @@}", "2", "3"),
    "slice": ("S = slice(@@)\ndef f(x): return x[S]", "1", "2"),
    "nesting": ("T = @@\ndef f(x): return len(T)", "((1, 2),)", "(1, 2)"),
    "fields": ("P = collections.namedtuple('P', '@@')(1, 2)\ndef f(x): return P.a", "a b", "b a"),
    "field default": ("class P(typing.NamedTuple): a: int = @@\ndef f(x): return P().a", "1", "2"),
    "numpy type": ("T = np.@@\ndef f(x): return T(x)", "int8", "int64"),
    "numba type": ("T = numba.@@\ndef f(x): return T(x)", "int8", "int64"),
    "builtin": ("from math import @@ as g\ndef f(x): return g(x)", "sin", "cos"),
    "ufunc": ("g = np.@@\ndef f(x): return g(x)", "sin", "cos"),
    "library": ("import @@ as m\ndef f(x): return m.random()", "random", "numpy.random"),
    "argument names": ("def g(@@): return 0\ndef f(x): return g(a=x, b=1)", "a, b", "b, a"),
    "keyword default": ("def f(x, *, k=@@): return k", "1", "2"),
    "module in a tuple": ("T = (module(K=@@),)\ndef f(x): return T[0].K", "1", "2"),
    "module as a default": ("def f(x, m=module(K=@@)): return m.K", "1", "2"),
    "module passed on": (
        "m = module(K=@@)\ng = numba.njit(lambda m: m.K)\ndef f(x): return g(m)",
        "1",
        "2",
    ),
    "getattr": ("m = module(K=@@)\ndef f(x): return getattr(m, 'K')", "1", "2"),
    "lazy module": ("m = module(__getattr__=lambda _: @@)\ndef f(x): return m.K", "1", "2"),
    "signature": ("g = numba.njit('@@(f8)')(lambda x: x)\ndef f(x): return g(x)", "i8", "f8"),
    "locals": ("f = numba.njit(locals={'y': numba.@@})(lambda x: (y := x))", "int8", "int64"),
    "vectorize": ("g = numba.vectorize(lambda x: x + @@)\ndef f(x): return g(x)", "1", "2"),
    "guvectorize": ("@numba.guvectorize('()->()')\ndef f(x, y): y[0] = @@", "1", "2"),
    "jitclass": (
        "@jitclass([])\nclass C:\n def __init__(s): pass\n def __len__(s): return @@\n"
        "def f(x): return len(C())",
        "1",
        "2",
    ),
    "jitable": ("g = register_jitable(lambda x: @@)\ndef f(x): return g(x)", "1", "2"),
    "intrinsic": ("g = intrinsic(lambda context: @@)\ndef f(x): return g()", "1", "2"),
    "lowering": ("lower_builtin(g)(lambda *_: @@)\ndef f(x): return g()", "1", "2"),
    "overload": (OVERLOAD.format("@@"), "1", "2"),
    "class attribute": ("class B: K = @@\nclass C(B): pass" + OVERLOAD.format("C.K"), "1", "2"),
    "dict": ("D = {'k': [@@]}" + OVERLOAD.format("D['k'][0]"), "1", "2"),
    "namespace": ("c = types.SimpleNamespace(k=@@)" + OVERLOAD.format("c.k"), "1", "2"),
    "slots": (
        "c = dataclasses.make_dataclass('C', 'k', slots=True)(@@)" + OVERLOAD.format("c.k"),
        "1",
        "2",
    ),
    "cached": ("c = functools.cache(lambda: @@)" + OVERLOAD.format("c()"), "1", "2"),
    "method": (
        "overload_method(numba.types.Array, 'odd')(lambda x: lambda x: @@)\n"
        "def f(x): return x.odd()",
        "1",
        "2",
    ),
    "operator": ("overload(operator.neg)(lambda x: lambda x: @@)\ndef f(x): return -x", "1", "2"),
}


@pytest.mark.parametrize("kind", EDITS)
def test_the_digest_changes_with_whatever_numba_freezes(kind, monkeypatch):
    source, before, after = EDITS[kind]
    cpu_target.target_context.refresh()  # Else Numba's own extensions could be dropped below.
    cpu_target.typing_context.refresh()

    def digest_with(text):
        with monkeypatch.context() as patch:  # What the source registers is dropped afterwards.
            for registry in (templates.builtin_registry, imputils.builtin_registry):
                for name, entries in vars(registry).items():
                    if isinstance(entries, list):
                        patch.setattr(registry, name, entries.copy())
            _extensions.cache_clear()
            scope = {"__name__": "user"}
            exec(PRELUDE + source.replace("@@", text), scope)
            return digest(scope["f"])

    assert digest_with(before) == digest_with(before) != digest_with(after)


@pytest.mark.parametrize(
    ("source", "edits"),
    [
        (
            "P = collections.namedtuple('P', '@@')\nx = P(0, 2)\ndef f(x): return x.a",
            ["a b", "b a"],
        ),
        ("class E(enum.IntEnum): A = @@\nx = 0\ndef f(x): return x + E.A", ["0", "2"]),
    ],
    ids=["fields of an argument", "enum"],
)
def test_an_edited_class_is_compiled_again(source, edits, tmp_path, monkeypatch):
    path = tmp_path / "user.py"
    path.touch()  # Numba watches this file, which stays as it is.
    results = []
    for text in edits:
        monkeypatch.setitem(sys.modules, "user", user := types.ModuleType("user"))
        exec(compile(PRELUDE + source.replace("@@", text), path, "exec"), vars(user))
        compiled = kernel(user.f)
        results.append((compiled(user.x), len(compiled.stats.cache_hits)))
    assert results == [(0, 0), (2, 0)]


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


def test_the_cache_survives_a_renamed_module(tmp_path):
    (tmp_path / "main.py").write_text(
        "import importlib, sys\n"
        "from ponder._jit import kernel\n"
        "pair = importlib.import_module(sys.argv[1]).Pair(1, 2)\n"
        "print(kernel(lambda pair: pair.b)(pair))\n"
    )
    module = tmp_path / "old.py"
    module.write_text("import collections\nPair = collections.namedtuple('Pair', 'a b')\n")
    assert run_python("main.py", "old") == "2\n"
    module.rename("new.py")
    assert run_python("main.py", "new") == "2\n"


def _add_rare(total, entries):
    for entry in entries:
        if rarely(entry):
            total[0] += entry


def test_a_kernel_that_trusts_its_first_argument_still_tells_the_others_apart():
    add, total = FirstUnchecked(kernel(_add_rare)), np.zeros(1)
    add(total, np.array([0, 1, 2]))
    add(total, np.array([0.5, 9, 0, 9])[::2])
    copy.deepcopy(add)(total, np.array([4]))
    assert total[0] == 7.5
