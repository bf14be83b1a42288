"""Helpers shared by the tests."""

import contextlib
import importlib
import os
import platform
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies as st

import seqkern as sk
from seqkern._base import choices, parallel

TESTS = Path(__file__).parent
ACTIVATIONS = ["identity", "sigmoid", "tanh", "relu", "hard_sigmoid"]

seeds = st.integers(0, 2**32 - 1).map(np.random.default_rng)
floats = st.sampled_from([np.float32, np.float64])
lengths = st.lists(st.integers(0, 9), max_size=12) | st.lists(st.integers(0, 3), max_size=150)
# From 1 up, and around the edges of every target's vectors and panels.
widths = st.integers(1, 18) | st.sampled_from([23, 24, 25, 31, 32, 33, 47, 48, 49, 63, 64, 65, 100])
# Every way that a cell's stages can be arranged.
FORMS = ["gru", "gru, reset before", "lstm", "lstm, peepholes", "lstm, projected"]
forms = st.sampled_from(FORMS)
each_form = pytest.mark.parametrize("form", FORMS)
each_cell = pytest.mark.parametrize("form", ["gru", "lstm"])
cell_options = st.fixed_dictionaries(
    {},
    optional={
        "gate_activation": st.sampled_from(ACTIVATIONS),
        "activation": st.sampled_from(ACTIVATIONS),
        "preactivation_clip": st.sampled_from([0.3, 2.0]),
        "reverse": st.booleans(),
    },
)
stack_kinds = st.lists(st.sampled_from(["forward", "reverse", "both"]), min_size=1, max_size=3)

numpy_keeps_the_gil = pytest.mark.skipif(
    np.__version__ < "2", reason="NumPy 1 lets go of the GIL to allocate zeros"
)
same_bits = pytest.mark.skipif(
    sk.info()["matmul"] == "blas", reason="BLAS may round a row by its neighbours"
)


def served(precision):
    """The format that a large product takes here, when that precision is asked for."""
    if sk.info()["target"] != "baseline":
        return precision
    if platform.machine().lower() in ("x86_64", "amd64"):
        return precision.replace("int8", "int16")
    return "int8" if precision == "int8" and sk.info()["vnni"] else "full"


needs_int16 = pytest.mark.skipif(served("int16") != "int16", reason="this target has no int16")
needs_int8 = pytest.mark.skipif(served("int8") != "int8", reason="this target has no int8")
needs_integers = pytest.mark.skipif(
    (served("int16"), served("int8")) != ("int16", "int8"), reason="this target lacks a format"
)


def golden(op):
    """Parametrise `case` over the recorded cases of one Paddle operator."""
    paths = sorted((TESTS / "golden/paddle").glob(f"{op}__*.npz"))
    assert paths
    cases = []
    for path in paths:
        with np.load(path) as data:
            case = {k: v.item() if v.ndim == 0 and "out" not in k else v for k, v in data.items()}
        cases.append(pytest.param(case, id=path.stem))
    return pytest.mark.parametrize("case", cases)


def assert_close(got, expected, tolerance=None):
    """Within the type's tolerance, relative to the largest expected value or to 1."""
    expected = np.asarray(expected)
    assert got.shape == expected.shape
    tolerance = tolerance or {"float32": 2e-5, "float64": 1e-12}[got.dtype.name]
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * scale)


def assert_same(got, expected):
    expected = np.asarray(expected)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    assert got.tobytes() == expected.tobytes()


def random_layer(rng, form, inputs, hidden, dtype=np.float32, bias=True, **options):
    # Unbounded activations need small weights, or rounding errors grow at every step.
    bounded = options.get("gate_activation", "sigmoid") == "sigmoid"
    scale = (1 if bounded else 0.2) / np.sqrt(max(inputs, hidden, 4))
    rows = (3 if "gru" in form else 4) * hidden
    outputs = (2 * hidden + 2) // 3 if "projected" in form else hidden
    shapes = {"weight_ih": (rows, inputs), "weight_hh": (rows, outputs)}
    shapes |= {"bias_ih": rows, "bias_hh": rows} if bias else {}
    shapes |= {"weight_hr": (outputs, hidden)} if "projected" in form else {}
    shapes |= {"peephole": (3, hidden)} if "peepholes" in form else {}
    weights = {name: rng.uniform(-scale, scale, s).astype(dtype) for name, s in shapes.items()}
    if "lstm" in form:
        return sk.LSTM(**weights, **options)
    return sk.GRU(**weights, **{"reset_after": "before" not in form} | options)


def random_gru(rng, *arguments, **options):
    return random_layer(rng, "gru", *arguments, **options)


def stack_of(layers):
    is_gru = isinstance(layers[0][0] if isinstance(layers[0], tuple) else layers[0], sk.GRU)
    return (sk.GRUStack if is_gru else sk.LSTMStack)(layers)


def random_stack(rng, kinds, inputs, hidden, dtype=np.float32, form="gru", **options):
    layers = []
    for kind in kinds:
        directions = {"forward": [False], "reverse": [True], "both": [False, True]}[kind]
        cells = [
            random_layer(rng, form, inputs, hidden, dtype, reverse=r, **options) for r in directions
        ]
        layers.append(tuple(cells) if kind == "both" else cells[0])
        inputs = len(cells) * cells[0].weights.weight_hh.shape[1]
    return stack_of(layers)


def arrays_in(value):
    """The arrays of any result, in order."""
    if isinstance(value, tuple | list):
        return [array for part in value for array in arrays_in(part)]
    return [] if value is None else [value]


def on_state(function, state):
    """Apply a function to a GRU's state, or to both arrays of an LSTM's."""
    return tuple(map(function, state)) if isinstance(state, tuple) else function(state)


def random_state(rng, model, *sequences):
    """For that many sequences, or one for all."""

    def like(array):
        return rng.uniform(-1, 1, (*array.shape[:-1], *sequences, array.shape[-1]))

    nothing = [] if hasattr(model, "table") else np.empty((0, model.input_size))
    return on_state(lambda array: like(array).astype(array.dtype), model.final_state(nothing))


def assert_all_close(got, expected, tolerance=None):
    for part, wanted in zip(arrays_in(got), arrays_in(expected), strict=True):
        assert_close(part, wanted, tolerance)


def assert_all_same(got, expected):
    for part, wanted in zip(arrays_in(got), arrays_in(expected), strict=True):
        assert_same(part, wanted)


@contextlib.contextmanager
def team_of(threads, split_products=None):
    """Run on that many threads, and check that a team really formed, and of which kind."""
    sk.set_num_threads(threads)
    parallel.take_counts()
    yield
    counts = parallel.take_counts()
    assert counts["teams"] > 0
    assert split_products is None or (counts["lockstep"] > 0) == split_products


@contextlib.contextmanager
def forced(choice, way):
    """Overrule one of the engine's rules, and check that some call came to that choice."""
    choices.force(choice, way)
    try:
        yield
    finally:
        was_reached = choices.force(choice, None)
    assert was_reached


def random_batch(rng, lengths, width, dtype=np.float32):
    offsets = np.cumsum([0, *lengths])
    return rng.standard_normal((offsets[-1], width)).astype(dtype), offsets


def disguises(array):
    """The same values, as users may hold them."""
    read_only = array.copy()
    read_only.flags.writeable = False
    unaligned = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), offset=1)
    unaligned[...] = array
    return {
        "read-only": read_only,
        "strided": np.repeat(array, 2, axis=-1)[..., ::2],
        "every other row": np.repeat(array, 2, axis=0)[::2],
        "reversed": array[::-1].copy()[::-1],
        "Fortran": np.asfortranarray(array),
        "unaligned": unaligned,
        "byte-swapped": array.astype(array.dtype.newbyteorder()),
        "buffer": memoryview(array),
    }


def optional(name):
    """An optional package: without it the test is skipped, unless all tests must run."""
    required = os.environ.get("SEQKERN_TEST_ALL") == "1"
    return importlib.import_module(name) if required else pytest.importorskip(name)


def run_python(*arguments, check=True, **environment):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | environment,
        cwd=TESTS,
        capture_output=True,
        encoding="utf-8",
        timeout=900,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def run_code(code, **keywords):
    return run_python("-c", textwrap.dedent(code), **keywords)


def golden_paths(case):
    if "path_table" in case:
        return sk.Paths(case["path_table"], case["path_code"])
    return sk.CodeTree.balanced(case["num_classes"]).paths(case["label"])
