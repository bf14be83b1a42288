"""Dense layers beside NumPy and PyTorch."""

from functools import partial

import numpy as np
import threadpoolctl
import torch

import seqkern as sk

from ..timing import SETTLE_SECONDS, Call, Table, fastest, race
from ..workloads import normal

SHAPES = ((64, 64), (257, 400), (128, 9), (256, 1), (13, 77), (1024, 1000))  # inputs, outputs


def dense_calls(x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> dict[str, Call]:
    """With a bias and no activation, which would cost the peers another pass."""

    def by_numpy(matrix: np.ndarray) -> np.ndarray:
        y = x.dot(matrix)
        y += bias
        return y

    return {
        "seqkern": partial(sk.Dense(weight, bias), x),
        "NumPy": fastest(partial(by_numpy, matrix) for matrix in (weight.T, weight.T.copy())),
        "PyTorch": partial(torch.nn.functional.linear, *map(torch.from_numpy, (x, weight, bias))),
    }


def dense(threads: int) -> Table:
    cores = {pool.get("architecture") for pool in threadpoolctl.threadpool_info()} - {None}
    table = Table("Dense", note=f"NumPy's OpenBLAS uses its {', '.join(cores)} kernels.")
    for inputs, outputs in SHAPES:
        weight, bias = normal((outputs, inputs)) * inputs**-0.5, normal((outputs,))
        for rows in (1, 32, 1000, min(10**5, 10**10 // weight.size)):
            x = normal((rows, inputs), seed=2)
            calls = dense_calls(x, weight, bias)
            calls["seqkern, int8"] = partial(sk.Dense(weight, bias, precision="int8"), x)
            seconds = race(calls, rounds=3, budget=0.03, settle=(threads > 1) * SETTLE_SECONDS)
            table.add(f"{rows} x {inputs} to {outputs}", seconds)
    return table
