"""Seeded inputs shared by the asv suites and the comparison."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

import seqkern as sk


def lognormal_lengths(count: int, median: float, sigma: float, cap: int) -> np.ndarray:
    lengths = np.random.default_rng(0).lognormal(np.log(median), sigma, count)
    return np.clip(np.rint(lengths), 1, cap).astype(np.int64)


def normal(shape: tuple[int, ...], dtype: DTypeLike = np.float32, seed: int = 1) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32).astype(dtype)


def gru_weights(inputs: int, hidden: int, dtype: DTypeLike = np.float32) -> list[np.ndarray]:
    """PyTorch's initial distribution."""
    rng, bound = np.random.default_rng(2), hidden**-0.5
    shapes = (3 * hidden, inputs), (3 * hidden, hidden), 3 * hidden, 3 * hidden
    return [rng.uniform(-bound, bound, shape).astype(dtype) for shape in shapes]


@dataclass(frozen=True)
class Workload:
    """A batch with log-normal lengths, and the size of the GRU that reads it."""

    batch: int
    median: float
    sigma: float
    cap: int
    inputs: int
    hidden: int

    def build(
        self, dtype: DTypeLike = np.float32
    ) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
        """Weights, rows and offsets."""
        lengths = lognormal_lengths(self.batch, self.median, self.sigma, self.cap)
        x = normal((int(lengths.sum()), self.inputs), dtype)
        return gru_weights(self.inputs, self.hidden, dtype), x, sk.offsets_from_lengths(lengths)

    @property
    def flop_per_row(self) -> int:
        return 6 * self.hidden * (self.inputs + self.hidden)


RAGGED = {
    "queries": Workload(256, 6, 0.6, 32, 128, 128),
    "sentences": Workload(64, 25, 0.6, 128, 256, 128),
    "events": Workload(256, 40, 1.0, 400, 32, 64),
    "tiny": Workload(2048, 10, 0.7, 64, 16, 16),
    "words": Workload(512, 8, 0.35, 24, 256, 256),
}
UNIFORM = {
    "clip": Workload(1, 500, 0, 500, 64, 128),
    "wide clip": Workload(1, 500, 0, 500, 256, 256),
    "dense": Workload(64, 50, 0, 50, 256, 512),
}
WORKLOADS = RAGGED | UNIFORM
WIDTHS = {
    f"H = {width}": Workload(256, 20, 0.6, 128, width, width)
    for width in (4, 8, 24, 96, 100, 128, 384, 400)
}
