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
from support import (
    assert_same,
    needs_int8,
    needs_integers,
    random_layer,
    run_code,
    seeds,
    served,
    team_of,
)

# docs/numerics.md states these.
BOUNDS = {"int16": 2e-3, "int8": 0.1}
each_precision = pytest.mark.parametrize("precision", [p for p in BOUNDS if served(p) == p])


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


def patterned(rng, shape, signs):
    """Numbers whose roundings are not independent: equal, of one sign, or in blocks."""
    rows, width = shape
    blocks = rng.choice([2, 4, 16])
    own_block = np.arange(width) * blocks // width == np.arange(rows)[:, None] % blocks
    peak = np.arange(width) == rng.integers(width, size=(rows, 1))
    levels = rng.normal(size=(rows, blocks))
    sizes = [
        rng.normal(size=shape),
        abs(rng.normal(size=shape)),
        rng.random(shape),
        np.ones(shape),
        1 + 0.01 * rng.normal(size=shape),
        rng.random(shape) < 0.5,
        own_block,
        own_block * rng.random(shape),
        1 + peak * 10 ** rng.uniform(0, 4, (rows, 1)),
        (1 + peak * 10 ** rng.uniform(0, 3, (rows, 1))) * (1 + 0.1 * rng.random(shape)),
        np.linspace(0, 1, width) + np.zeros(shape),
        levels[:, np.arange(width) * blocks // width],
        levels[:, np.arange(width) % blocks],
        levels[:1, np.arange(width) % blocks] + np.zeros(shape),
    ]
    return sizes[rng.integers(len(sizes))] * [1, 1, -1, signs][rng.integers(4)]


@each_precision
@given(seeds, st.sampled_from([32, 64, 130, 512, 2000]))
def test_the_bound_holds_where_roundings_lean_one_way(precision, rng, inputs):
    signs = rng.choice([-1, 1], inputs)
    weight = patterned(rng, (200, inputs), signs) * 10 ** rng.uniform(
        -2, 0, (rng.choice([1, 200]), 1)
    )
    # Each row has a size of its own, so some lie just within the bound.
    x = patterned(rng, (300, inputs), signs) * 10 ** rng.uniform(-3, 2, (300, 1))
    float32_error = 6e-8 * inputs * abs(x) @ abs(weight).T
    error = np.maximum(0, errors(x, weight, precision) - float32_error)
    assert np.sqrt(np.mean(error**2)) <= BOUNDS[precision] / 2
    assert np.sqrt(np.mean(error**2, axis=1)).max() <= 3 * BOUNDS[precision]


@each_precision
@pytest.mark.parametrize("levels", [(0.4, 0.6), (1.4, 1.6), (10.4, 10.6), (50.4, 50.6)])
def test_the_bound_holds_where_roundings_follow_the_weights(rng, precision, levels):
    group = rng.random(2048) < 0.5
    weight = rng.normal(size=(64, 1)) * np.where(group, 0.05, -0.05)
    x = np.r_[127, np.where(group, *levels)[1:]] * np.geomspace(1e-4, 1, 50)[:, None]
    assert np.sqrt(np.mean(errors(x, weight, precision) ** 2, 1)).max() <= 1.5 * BOUNDS[precision]


@each_precision
@pytest.mark.parametrize("signs", ["one", "the weights'"])
def test_an_input_that_persists_meets_errors_that_cancel(rng, precision, signs):
    weight = 0.05 * rng.normal(size=(96, 512))
    steady = np.ones(512) if signs == "one" else rng.choice([-1, 1], 512)
    weight = weight if signs == "one" else abs(weight) * steady / 4
    x = (steady + 0.1 * rng.normal(size=(4000, 512))).astype("f")
    error = sk.Dense(weight, precision=precision)(x) - x @ weight.T
    assert np.sqrt(np.mean(error.mean(0) ** 2)) < 0.35 * np.sqrt(np.mean(error**2))


@needs_integers
def test_a_row_that_would_mostly_round_to_zero_keeps_its_small_results(rng):
    filters = np.kron(np.eye(64), np.ones(4)) / 4  # bands of a spectrum
    power = rng.uniform(0.5, 1, (10, 256)) * np.where(np.arange(256) < 8, 1, 1e-4)
    power[5:, 8:] = 0  # exact zeros lose nothing
    dense = sk.Dense(filters, precision="int8")
    np.testing.assert_allclose(dense(power), power @ filters.T, rtol=0.5)
    assert dense.formats() == {"weight": {"int8": 0.5, "int16": 0.5}}


@needs_integers
def test_a_stacks_minor_product_is_not_worth_int8(rng):
    layers = [random_layer(rng, "lstm", inputs, 200, precision="int8") for inputs in (32, 200)]
    stack = sk.LSTMStack(layers)
    stack(rng.normal(size=(20, 32)))
    first = {name: next(iter(shares)) for name, shares in stack.formats().items()}
    assert first.pop("weight_ih_l0") == "int16"
    assert first == dict.fromkeys(["weight_hh_l0", "weight_ih_l1", "weight_hh_l1"], "int8")
    later = [random_layer(rng, "lstm", 200, 200, precision="int8") for _ in range(12)]
    mixed = sk.LSTMStack([random_layer(rng, "lstm", 32, 200, precision="int16"), *later])
    mixed(rng.normal(size=(20, 32)))
    assert next(iter(mixed.formats()["weight_ih_l1"])) == "int16"


@needs_int8
def test_threads_that_split_a_product_count_its_rows_once(rng):
    lstm, x = random_layer(rng, "lstm", 64, 512, precision="int8"), rng.normal(size=(400, 64))
    x[::4] *= 1e6
    with team_of(2, split_products=True):
        lstm(x)
    assert lstm._network.count_rows()[0][2] == {"int8": 300, "int16": 0, "full": 100}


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


@needs_integers
def test_every_target_finds_the_same_sums(rng, tmp_path):
    cases = [
        (sk.Dense(rng.normal(size=(200, n)) / n, precision=name), rng.normal(size=(9, n)))
        for n in (32, 48, 101, 256, 1000)
        for name in BOUNDS
    ]
    results = [(dense, x, dense(x), dense.formats()) for dense, x in cases]
    (tmp_path / "cases").write_bytes(pickle.dumps(results))
    code = f"""
        import pickle
        for dense, x, expected, formats in pickle.load(open({str(tmp_path / "cases")!r}, "rb")):
            if dense.formats() == formats != {{"weight": {{"full": 1}}}}:
                assert (dense(x) == expected).all()
                print("compared")
    """
    for target in sk.info()["targets"]:
        assert "compared" in run_code(code, SEQKERN_TARGET=target, SEQKERN_VNNI="0").stdout


@needs_integers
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
