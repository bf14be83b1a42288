"""asv suites for pooling, the CRF and the optimisers."""

import numpy as np

import seqkern as sk

from .workloads import lognormal_lengths, normal, zipf_indices


class Pooling:
    params = ([1, 100, 256], [1, 2])
    param_names = ("columns", "threads")

    def setup(self, columns: int, threads: int) -> None:
        sk.set_num_threads(threads)
        self.offsets = sk.offsets_from_lengths(lognormal_lengths(1024, 20, 0.6, 200))
        self.values, self.grad = normal((self.offsets[-1], columns)), normal((1024, columns))
        self.index = zipf_indices(len(self.values), len(self.values))

    def time_sum(self, *_: object) -> None:
        sk.sequence_pool(self.values, self.offsets)

    def time_bag(self, *_: object) -> None:
        sk.sequence_pool(self.values, self.offsets, index=self.index)

    def time_max_grad(self, *_: object) -> None:
        sk.sequence_pool_grad(self.grad, self.values, self.offsets, "max")

    def time_softmax(self, *_: object) -> None:
        sk.sequence_softmax(self.values, self.offsets)


class Crf:
    params = ([9, 57], [1, 2])
    param_names = ("tags", "threads")

    def setup(self, tags: int, threads: int) -> None:
        sk.set_num_threads(threads)
        self.offsets = sk.offsets_from_lengths(lognormal_lengths(256, 24, 0.6, 100))
        self.emissions, self.transitions = normal((self.offsets[-1], tags)), normal((tags, tags))
        self.tags = self.emissions.argmax(1)

    def time_decode(self, *_: object) -> None:
        sk.crf.decode(self.emissions, self.offsets, self.transitions)

    def time_loss_and_gradients(self, *_: object) -> None:
        sk.crf.vjp(self.emissions, self.offsets, self.tags, self.transitions).backward()


class Optimizers:
    params = (["Adagrad", "Adam"], [1, 2])
    param_names = ("optimizer", "threads")

    def setup(self, optimizer: str, threads: int) -> None:
        sk.set_num_threads(threads)
        self.optimizer = getattr(sk.optim, optimizer)([normal((50_000, 64))], 1e-3)
        self.grad, rows = normal((50_000, 64)), np.unique(zipf_indices(50_000, 10_000))
        self.sparse = sk.SparseRows(rows, self.grad[rows])

    def time_dense_step(self, *_: object) -> None:
        self.optimizer.step([self.grad])

    def time_sparse_step(self, *_: object) -> None:
        self.optimizer.step([self.sparse])
