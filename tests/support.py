"""Helpers shared by the tests."""

import importlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies as st

import seqkern as sk

TESTS = Path(__file__).parent
ACTIVATIONS = ["identity", "sigmoid", "tanh", "relu"]

seeds = st.integers(0, 2**32 - 1).map(np.random.default_rng)
floats = st.sampled_from([np.float32, np.float64])
lengths = st.lists(st.integers(0, 9), max_size=12) | st.lists(st.integers(0, 3), max_size=150)
# From 1 up, and around the edges of every target's vectors and panels.
widths = st.integers(1, 18) | st.sampled_from([23, 24, 25, 31, 32, 33, 47, 48, 49, 63, 64, 65, 100])
gru_options = st.fixed_dictionaries(
    {},
    optional={
        "reset_after": st.booleans(),
        "update_keeps_state": st.booleans(),
        "gate_activation": st.sampled_from(ACTIVATIONS),
        "activation": st.sampled_from(ACTIVATIONS),
        "preactivation_clip": st.sampled_from([0.3, 2.0]),
        "reverse": st.booleans(),
    },
)
stack_kinds = st.lists(st.sampled_from(["forward", "reverse", "both"]), min_size=1, max_size=3)

# BLAS keeps a row's bits only on the cores where seqkern chooses it unasked.
same_bits = pytest.mark.skipif(
    os.environ.get("SEQKERN_MATMUL") == "blas", reason="the BLAS back end was forced"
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


def random_gru(rng, inputs, hidden, dtype=np.float32, bias=True, **options):
    shapes = [(3 * hidden, inputs), (3 * hidden, hidden)] + [(3 * hidden,)] * (2 * bias)
    # Unbounded activations need small weights, or rounding errors grow at every step.
    bounded = options.get("gate_activation", "sigmoid") == "sigmoid"
    scale = (1 if bounded else 0.2) / np.sqrt(max(inputs, hidden, 4))
    return sk.GRU(*(rng.uniform(-scale, scale, s).astype(dtype) for s in shapes), **options)


def random_stack(rng, kinds, inputs, hidden, dtype=np.float32, **options):
    layers = []
    for kind in kinds:
        directions = {"forward": [False], "reverse": [True], "both": [False, True]}[kind]
        grus = [random_gru(rng, inputs, hidden, dtype, reverse=r, **options) for r in directions]
        layers.append(tuple(grus) if kind == "both" else grus[0])
        inputs = len(grus) * hidden
    return sk.GRUStack(layers)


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
