"""asv suites for the gathers."""

import numpy as np

import seqkern as sk

from .workloads import normal, zipf_indices


class Gather:
    params = ([1, 16, 128], ["uniform", "zipf"], [1, 2])
    param_names = ("columns", "indices", "threads")

    def setup(self, columns: int, indices: str, threads: int) -> None:
        sk.set_num_threads(threads)
        rows, count = 2**23 // columns, 50_000
        uniform = np.random.default_rng(0).integers(0, rows, count)
        self.index = zipf_indices(rows, count) if indices == "zipf" else uniform
        self.pairs = np.stack(np.divmod(self.index, 64), axis=1)
        self.table, self.grad = normal((rows, columns)), normal((count, columns))

    def time_gather(self, *_: object) -> None:
        sk.gather(self.table, self.index)

    def time_gather_nd(self, columns: int, *_: object) -> None:
        sk.gather_nd(self.table.reshape(-1, 64, columns), self.pairs)

    def time_gather_grad(self, *_: object) -> None:
        sk.gather_grad(self.grad, self.index, self.table.shape)

    def time_sparse_gather_grad(self, *_: object) -> None:
        sk.gather_grad(self.grad, self.index, self.table.shape, sparse=True)

    def time_scatter_add(self, *_: object) -> None:
        sk.scatter_add(self.table, self.index, self.grad)
