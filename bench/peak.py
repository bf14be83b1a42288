"""The machine's peaks of multiply-adds and of reads, on the instruction set that seqkern uses."""

import importlib
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import ModuleType
from unittest import mock

import numpy as np

import seqkern as sk

from .timing import best_seconds

ROUNDS = 200_000  # about half a millisecond
READ_BYTES = 32 << 20  # likewise
FLAGS = {
    "baseline": "-DVECTOR_BYTES=16",
    "avx2": "-DVECTOR_BYTES=32 -mavx2 -mfma",
    "avx512": "-DVECTOR_BYTES=64 -mavx512f -mfma",
}


def compiled(name: str) -> ModuleType:
    """One of the benchmarks' own Cython modules, built for the target in use."""
    import pyximport

    flags = f"-O3 -DREAL_BITS=32 {FLAGS[sk.info()['target']]}"
    setup = {"include_dirs": [str(Path(__file__).parents[1])]}
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, CFLAGS=flags):
        importers = pyximport.install(build_dir=folder, setup_args=setup, language_level=3)
        try:
            return importlib.import_module(name)
        finally:
            pyximport.uninstall(*importers)


def read_speed(size: int) -> float:
    """Measure the bytes a second at which one thread reads `size` bytes over and over."""
    ones = np.ones(size // 4 + 16, np.float32)
    aligned = ones[-ones.ctypes.data % 64 // 4 :][: size // 4]  # a split read would count twice
    call = partial(compiled("bench.peak_probe").read, aligned, 1 + READ_BYTES // size)
    return call() / best_seconds(call, 0.3)


class Peak:
    """float32 FLOP a second, with every thread running nothing but multiply-adds."""

    def __init__(self, threads: int) -> None:
        self.spin, self.threads, self.flops = compiled("bench.peak_probe").spin, threads, 0.0

    def measure(self) -> None:
        """Each thread's best moment counts, as in a race, so that noise cannot lower the peak."""
        flop = self.spin(ROUNDS)
        with ThreadPoolExecutor(self.threads) as pool:
            calls = [partial(self.spin, ROUNDS)] * self.threads
            best = min(pool.map(partial(best_seconds, budget=0.3), calls))
        self.flops = max(self.flops, self.threads * flop / best)

    def share(self, flop: float, seconds: float) -> str:
        self.measure()  # again for each row, since the machine's pace drifts
        share = flop / seconds / self.flops
        if share > 1:
            raise RuntimeError(f"{share:.0%} of the peak: the peak or the FLOP count is wrong")
        return f"{share:.0%}"
