"""The integer products, which Dense and the cells share, and their error bound."""

import os
import pickle
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import seqkern as sk
from support import assert_same, run_code, seeds

# docs/numerics.md states these.
BOUNDS = {"int16": 2e-3, "int8": 0.1}
each_precision = pytest.mark.parametrize("precision", BOUNDS)


def errors(x, weight, precision):
    x, weight = x.astype(np.float32), weight.astype(np.float32)
    return abs(sk.Dense(weight, precision=precision)(x) - x.astype(float) @ weight.T)


def awkward(rng, shape):
    """Heavy tails, offsets, zeros, and rows and columns of very different sizes."""
    array = rng.standard_t(rng.choice([1, 3, 100]), shape) + rng.choice([0, 0, 5, 2000])
    for axes in (shape[0], 1), shape[1], ():
        array *= 10 ** (rng.uniform(-1, 1, axes) * rng.choice([0, 1, 4]))
    return array * (rng.random(shape) < rng.choice([0.05, 1]))


@each_precision
@given(seeds, st.sampled_from([32, 47, 64, 130, 1000]))
def test_the_bound_holds_for_any_input(precision, rng, inputs):
    x, weight = awkward(rng, (30, inputs)), awkward(rng, (200, inputs))
    float32_error = 6e-8 * inputs * abs(x) @ abs(weight).T
    error = np.maximum(0, errors(x, weight, precision) - float32_error)
    assert np.sqrt(np.mean(error**2, axis=1)).max() <= BOUNDS[precision]
    assert error.max() <= 6 * BOUNDS[precision]


@each_precision
def test_no_sum_overflows_at_any_width(rng, precision):
    for width in [*range(32, 300), *range(300, 4097, 61), 4096, 65536]:
        rows = np.zeros((7, width))
        rows[0], rows[1], rows[2], rows[3] = 1, -1, rng.choice([-1, 1], width), np.arange(width)
        rows[4, 0] = rows[5, -1] = 1
        rows /= np.maximum(1, np.linalg.norm(rows, axis=1, keepdims=True))
        x = np.vstack([rows * scale for scale in (1, 1e-3, 1e-28)])
        norms = np.linalg.norm(x, axis=1, keepdims=True)
        error = errors(x, np.resize(rows, (192 if width < 128 else 48, width)), precision)
        # Equal entries all round the same way, so their errors add up. An overflow would cost 100%.
        assert (error <= {"int16": 0.01, "int8": 0.1}[precision] * norms).all(), width


@each_precision
def test_integers_are_really_used(rng, precision):
    error = errors(rng.normal(size=(50, 200)), rng.normal(size=(64, 200)) / 200**0.5, precision)
    assert 0.5 < np.sqrt(np.mean(error**2)) / {"int16": 1e-4, "int8": 1e-2}[precision] < 2


def test_every_target_finds_the_same_sums(rng, tmp_path):
    cases = [
        (sk.Dense(rng.normal(size=(200, n)) / n, precision=name), rng.normal(size=(9, n)))
        for n in (32, 48, 101, 256, 1000)
        for name in BOUNDS
    ]
    (tmp_path / "cases").write_bytes(pickle.dumps([(dense, x, dense(x)) for dense, x in cases]))
    code = f"""
        import pickle
        for dense, x, expected in pickle.load(open({str(tmp_path / "cases")!r}, "rb")):
            assert (dense(x) == expected).all()
    """
    for target in sk.info()["targets"]:
        run_code(code, SEQKERN_TARGET=target, SEQKERN_VNNI="0")


def test_a_finer_format_is_made_when_a_row_first_needs_it(rng):
    weight, x = rng.normal(size=(512, 512)).astype("f") / 23, rng.normal(size=(4, 512)).astype("f")
    tracemalloc.start()
    dense, sizes = sk.Dense(weight, precision="int8"), []
    for scale in (1, 1, 1e4, 1e4):
        dense(x * scale)
        sizes.append(tracemalloc.get_traced_memory()[0] / weight.nbytes)
    del dense
    sizes.append(tracemalloc.get_traced_memory()[0] / weight.nbytes)
    tracemalloc.stop()
    # Its own copy and int8; then int16 and float32 too; then nothing.
    np.testing.assert_allclose(sizes, [1.25, 1.25, 2.75, 2.75, 0], atol=0.04)


@each_precision
def test_threads_that_need_a_finer_format_at_once_get_the_same_bits(rng, precision):
    weight = rng.normal(size=(700, 300)) / 17
    x = rng.normal(size=(200, 300)) * 10.0 ** rng.integers(0, 5, (200, 1))
    expected = sk.Dense(weight, precision=precision)(x)
    with ThreadPoolExecutor(4) as pool:
        for _ in range(5):
            for result in pool.map(sk.Dense(weight, precision=precision), [x] * 4):
                assert_same(result, expected)


@pytest.mark.skipif(
    sys.platform != "linux" or os.environ.get("SEQKERN_CHECKED") == "1",
    reason="caps the memory of glibc's allocator",
)
def test_a_row_is_still_right_with_no_memory_for_its_format():
    run_code("""
        import resource, numpy as np, seqkern as sk
        sk.set_num_threads(1)
        weight = np.random.default_rng(0).standard_normal((4099, 8192), "f")
        dense, x = sk.Dense(weight, np.ones(4099), precision="int8"), 1e4 * weight[:2]
        expected = 1 + np.einsum("ik,jk", x, weight, dtype=float)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**24, -1))
        assert np.allclose(dense(x), expected, rtol=1e-6)
    """)
