"""Gathers and their gradients beside the best of NumPy, SciPy and PyTorch."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np
import scipy.sparse
import torch

import seqkern as sk

from ..timing import Call, Table, fastest, geometric_mean, race
from ..workloads import normal, zipf_indices

TABLE_BYTES = {"in cache": 2**17, "out of cache": 2**26}


def cases() -> Iterator[tuple[str, tuple[int, int], np.ndarray, int]]:
    """Name, table shape, indices and axis."""
    rng = np.random.default_rng(0)
    for (place, size), row_bytes, zipf in product(TABLE_BYTES.items(), (4, 64, 512, 4096), (0, 1)):
        rows, count = size // row_bytes, min(200_000, 2**23 // row_bytes)
        index = zipf_indices(rows, count) if zipf else rng.integers(0, rows, count)
        name = f"{row_bytes}-byte rows, {place}, {'Zipf' if zipf else 'uniform'}"
        yield name, (rows, row_bytes // 4), index, 0
    for place, size in TABLE_BYTES.items():
        yield f"last axis, {place}", (size // 4096, 1024), rng.integers(0, 1024, 512), 1


def contenders(x: np.ndarray, index: np.ndarray, axis: int) -> dict[str, list[Call]]:
    """For each operation, seqkern's call and then the peers'."""
    grad, shape = x.take(index, axis), x.shape
    if shape[1] == 1:  # NumPy and PyTorch are quicker on vectors than on columns
        x, grad, shape = x[:, 0], grad[:, 0], shape[:1]
    tx, tgrad, tindex = map(torch.from_numpy, (x, grad, index))
    where = (slice(None),) * axis + (index,)
    ones, starts = np.ones(len(index), x.dtype), np.arange(len(index) + 1)

    def with_scipy() -> np.ndarray:
        spread = scipy.sparse.csc_array((ones, index, starts), (shape[axis], len(index)))
        return grad @ spread.T if axis else spread @ grad

    spread_index = tindex.long().expand(tgrad.shape) if axis else tindex.long()
    other_torch = axis == 1 or len(shape) == 1
    target = x.copy()
    ttarget = torch.from_numpy(target)
    return {
        "gather": [
            partial(sk.gather, x, index, axis),
            partial(x.take, index, axis),
            partial(x.__getitem__, where),
            partial(tx.index_select, axis, tindex),
            *[partial(tx.gather, axis, spread_index)] * other_torch,
        ],
        "gather_grad": [
            partial(sk.gather_grad, grad, index, shape, axis),
            with_scipy,
            lambda: np.add.at(np.zeros(shape, x.dtype), where, grad),
            lambda: tx.new_zeros(shape).index_add_(axis, tindex, tgrad),
            *[lambda: tx.new_zeros(shape).scatter_add_(axis, spread_index, tgrad)] * other_torch,
        ],
        "scatter_add": [
            partial(sk.scatter_add, target, index, grad, axis),
            lambda: np.add(target, with_scipy(), out=target),
            partial(np.add.at, target, where, grad),
            partial(ttarget.index_add_, axis, tindex, tgrad),
            *[partial(ttarget.scatter_add_, axis, spread_index, tgrad)] * other_torch,
        ],
    }


def grid(threads: int) -> Table:
    table, speedups = Table("Gathers: speed-up over the best of NumPy, SciPy and PyTorch"), []
    for name, shape, index, axis in cases():
        table.rows.append({"case": name})
        for operation, (ours, *peers) in contenders(normal(shape), index, axis).items():
            seconds = race({"seqkern": ours, "peer": fastest(peers)}, rounds=2, budget=0.04)
            speedups.append(seconds["peer"] / seconds["seqkern"])
            table.rows[-1][operation] = f"{speedups[-1]:.2f}x"
    table.note = f"The geometric mean is {geometric_mean(speedups):.2f}x."
    return table


def special(threads: int) -> Table:
    table, rng = Table("Other gathers"), np.random.default_rng(0)
    x, index = normal((1000, 64)), rng.integers(0, 1000, 32)
    calls = {"seqkern": partial(sk.gather, x, index), "NumPy": partial(x.take, index, 0)}
    table.add("32 rows of 1,000 x 64", race(calls))
    cube, pairs = normal((256, 256, 16)), rng.integers(0, 256, (200_000, 2))
    calls = {
        "seqkern": partial(sk.gather_nd, cube, pairs),
        "NumPy": lambda: cube.reshape(-1, 16).take(np.ravel_multi_index(pairs.T, (256, 256)), 0),
    }
    table.add("gather_nd, 200,000 pairs into 256 x 256 x 16", race(calls))
    return table
