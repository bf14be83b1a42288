"""Seeded inputs shared by the asv suites and the comparison."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

import seqkern as sk


def lognormal_lengths(count: int, median: float, sigma: float, cap: int) -> np.ndarray:
    lengths = np.random.default_rng(0).lognormal(np.log(median), sigma, count)
    return np.clip(np.rint(lengths), 1, cap).astype(np.int64)


def normal(shape: tuple[int, ...], dtype: DTypeLike = np.float32, seed: int = 1) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32).astype(dtype)


CELLS = {"GRU": 3, "LSTM": 4}  # and their gates


def cell_weights(
    cell: str, inputs: int, hidden: int, dtype: DTypeLike = np.float32
) -> list[np.ndarray]:
    """PyTorch's initial distribution."""
    rng, bound, rows = np.random.default_rng(2), hidden**-0.5, CELLS[cell] * hidden
    shapes = (rows, inputs), (rows, hidden), rows, rows
    return [rng.uniform(-bound, bound, shape).astype(dtype) for shape in shapes]


gru_weights = partial(cell_weights, "GRU")


def cell_of(weights: list[np.ndarray]) -> str:
    return "GRU" if len(weights[1]) == 3 * weights[1].shape[1] else "LSTM"


def layer_of(weights: list[np.ndarray], precision: str = "full") -> sk.GRU | sk.LSTM:
    return getattr(sk, cell_of(weights))(*weights, precision=precision)


def flop_of(weights: list[np.ndarray], x: np.ndarray) -> int:
    return 2 * len(x) * (weights[0].size + weights[1].size)


@dataclass(frozen=True)
class Workload:
    """A batch with log-normal lengths, and the size of the layer that reads it."""

    batch: int
    median: float
    sigma: float
    cap: int
    inputs: int
    hidden: int

    def build(
        self, dtype: DTypeLike = np.float32, cell: str = "GRU"
    ) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
        """Weights, rows and offsets."""
        lengths = lognormal_lengths(self.batch, self.median, self.sigma, self.cap)
        x = normal((int(lengths.sum()), self.inputs), dtype)
        weights = cell_weights(cell, self.inputs, self.hidden, dtype)
        return weights, x, sk.offsets_from_lengths(lengths)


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
    for width in (4, 5, 8, 16, 20, 24, 48, 96, 100, 128, 384, 400)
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
