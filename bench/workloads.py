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

# classes, columns, samples
TREE_SIZES = ((10**4, 128, 256), (10**5, 128, 4096), (10**6, 256, 4096))


def zipf_indices(size: int, count: int, seed: int = 3) -> np.ndarray:
    """Index i has a probability proportional to 1 / (i + 1)."""
    odds = 1 / np.arange(1, size + 1)
    return np.random.default_rng(seed).choice(size, count, p=odds / odds.sum())


def tree_problem(classes: int, columns: int, samples: int) -> tuple[np.ndarray, ...]:
    """Rows, uniform labels, weights and biases."""
    labels = np.random.default_rng(4).integers(0, classes, samples)
    weight, bias = normal((classes - 1, columns), seed=5), normal((classes - 1, 1), seed=6)
    return normal((samples, columns)), labels, weight * columns**-0.5, bias


def trained_tree(classes: int, columns: int) -> tuple[np.ndarray, sk.CodeTree, np.ndarray]:
    """Held-out rows, a tree and its weights, after SGD on noisy centres of Zipf classes."""
    rng, centres, batch = np.random.default_rng(7), normal((classes, columns)), 256
    labels = zipf_indices(classes, 2000 * batch)
    tree = sk.CodeTree.huffman(np.bincount(labels, minlength=classes) + 1)
    weight = np.zeros((tree.num_nodes, columns), np.float32)
    for step, some in enumerate(labels.reshape(-1, batch)):
        x = centres[some] + rng.standard_normal((batch, columns), np.float32) / 2
        if step < 1999:
            gradients = sk.hsoftmax.vjp(x, tree.paths(some), weight).backward(sparse=True)
            sk.scatter_add(weight, *gradients.weight, scale=-0.005)
    return x, tree, weight
