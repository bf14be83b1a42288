"""The build uses the best instructions that the CPU has, as NumPy finds them."""

import importlib.util
import os
import platform
import sys

import numpy as np
import pytest

import seqkern as sk

CPU = (np._core if np.__version__ >= "2" else np.core)._multiarray_umath.__cpu_features__
IS_ARM = platform.machine().lower() in ("aarch64", "arm64")
pytestmark = pytest.mark.skipif(
    bool(os.environ.keys() & {"SEQKERN_TARGET", "SEQKERN_VNNI", "SEQKERN_MATMUL"}),
    reason="the environment chooses",
)


def test_the_widest_vectors_are_in_use():
    has_avx2 = CPU["AVX2"] and CPU["FMA3"]
    best = "avx512" if CPU["AVX512BW"] and CPU["AVX512VL"] else "avx2" if has_avx2 else "baseline"
    assert (sk.info()["target"], sk.info()["matmul"]) == (best, "tile")


@pytest.mark.skipif("SEQKERN_TEST_WHEEL" not in os.environ, reason="a compiler may lack them")
def test_a_wheel_has_dot_products_and_on_linux_openmp():
    if IS_ARM or sk.info()["target"] == "avx512":  # NumPy does not look for AVX2's
        assert sk.info()["vnni"] == CPU["ASIMDDP" if IS_ARM else "AVX512VNNI"]
    assert sk.info()["openmp"] == (sys.platform == "linux")


@pytest.mark.skipif("SEQKERN_TEST_WHEEL" not in os.environ, reason="a compiler may lack them")
def test_a_wheel_has_the_kernels_for_other_cpus_too():
    wide = ["baseline"] if IS_ARM else ["avx2", "avx512"]
    names = [f"{target}_float{bits}" for target in {"baseline", *wide} for bits in (32, 64)]
    names += [f"{target}_vnni_float32" for target in wide]
    assert [name for name in names if not importlib.util.find_spec(f"seqkern._simd.{name}")] == []
