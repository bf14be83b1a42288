"""Gathers and their gradients beside NumPy, SciPy and PyTorch."""

from functools import partial

import numpy as np
import torch

import seqkern as sk

from ..indexing import contenders
from .draws import Draw, Rng, draw_array, draw_dtype, draw_indices, spread


def one_axis(rng: Rng, _: int) -> Draw:
    width, axis = spread(rng, 1024), int(rng.random() < 0.3)
    size, count = spread(rng, 4e6 / width), spread(rng, min(10**5, 2e6 / width))
    shape = (width + 1, size + 1) if axis else (size, width)
    (form, x), index = draw_array(rng, shape, draw_dtype(rng)), draw_indices(rng, size, count)
    calls = contenders(x, index, axis)
    if axis == 0:
        grad = x[index]
        rows, values = torch.from_numpy(index).long()[None], torch.from_numpy(grad)
        calls["gather_grad, sparse"] = [
            partial(sk.gather_grad, grad, index, shape, sparse=True),
            lambda: torch.sparse_coo_tensor(rows, values, shape, check_invariants=False).coalesce(),
        ]
    return f"{count} {index.dtype} into axis {axis} of {shape}, {form}", calls


def many_axes(rng: Rng, _: int) -> Draw:
    width, depth = spread(rng, 1024), int(rng.integers(1, 4))
    size, count = spread(rng, (4e6 / width) ** (1 / depth)), spread(rng, min(10**5, 2e6 / width))
    shape, index = (*[size] * depth, width), draw_indices(rng, size, (count, depth))
    form, x = draw_array(rng, shape, draw_dtype(rng))
    grad = x[*index.T]

    def rows() -> np.ndarray:
        return np.ravel_multi_index(index.T, shape[:-1])

    def with_torch() -> torch.Tensor:
        source = torch.from_numpy(grad)
        return source.new_zeros(size**depth, width).index_add_(0, torch.from_numpy(rows()), source)

    calls = {
        "gather_nd": [
            partial(sk.gather_nd, x, index),
            lambda: x[*index.T],
            lambda: x.reshape(-1, width).take(rows(), 0),
        ],
        "gather_nd_grad": [
            partial(sk.gather_nd_grad, grad, index, shape),
            lambda: np.add.at(np.zeros(shape, x.dtype), tuple(index.T), grad),
            with_torch,
        ],
    }
    return f"{index.shape} {index.dtype} into {shape}, {form}", calls
