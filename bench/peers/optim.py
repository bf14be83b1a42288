"""The optimisers beside PyTorch's fused and sparse ones."""

from functools import partial

import numpy as np
import torch

import seqkern as sk

from ..timing import Call, Table, race
from ..workloads import normal, zipf_indices

OPTIONS = {"SGD": {"momentum": 0.9}, "Adagrad": {}, "Adam": {}}
MODELS = {
    "a GRU of 64": [(192, 64), (192, 64), (192,), (192,)],
    "two BiLSTMs of 256": [(1024, 512), (1024, 256), (1024,), (1024,)] * 4,
    "200,000 x 64": [(200_000, 64)],
}


def dense_contenders(
    name: str, shapes: list[tuple[int, ...]], dtype: str = "float32", max_norm: float | None = None
) -> list[Call]:
    params, grads = ([normal(shape, dtype, seed) for shape in shapes] for seed in (1, 2))
    tensors = [torch.tensor(param) for param in params]
    for tensor, grad in zip(tensors, grads, strict=True):
        tensor.grad = torch.tensor(grad)
    peer = getattr(torch.optim, name)(tensors, 1e-3, fused=True, **OPTIONS[name])

    def theirs() -> None:
        if max_norm:
            torch.nn.utils.clip_grad_norm_(tensors, max_norm, foreach=True)
        peer.step()

    ours = getattr(sk.optim, name)(params, 1e-3, **OPTIONS[name])
    return [partial(ours.step, grads, max_norm=max_norm), theirs]


def sparse_contenders(name: str, table: np.ndarray, rows: np.ndarray) -> list[Call]:
    """PyTorch is told if the rows are sorted and unique."""
    torch.sparse.check_sparse_tensor_invariants.disable()
    grad, tensor = normal((len(rows), table.shape[1]), table.dtype), torch.tensor(table)
    tensor.grad = torch.sparse_coo_tensor(
        rows[None], grad, table.shape, is_coalesced=bool((np.diff(rows) > 0).all())
    )
    peer = getattr(torch.optim, "SparseAdam" if name == "Adam" else name)([tensor], 1e-3)
    ours = getattr(sk.optim, name)([table], 1e-3)
    return [partial(ours.step, [sk.SparseRows(rows, grad)]), peer.step]


def add_race(table: Table, case: str, calls: list[Call]) -> None:
    table.add(case, race(dict(zip(("seqkern", "PyTorch"), calls, strict=True)), rounds=2))


def dense(threads: int) -> Table:
    table = Table("Dense optimiser steps, beside PyTorch's fused ones")
    for model, shapes in MODELS.items():
        for name in OPTIONS:
            add_race(table, f"{name}, {model}", dense_contenders(name, shapes))
        add_race(
            table, f"Adam with clipping, {model}", dense_contenders("Adam", shapes, max_norm=1)
        )
    return table


def sparse(threads: int) -> Table:
    table = Table("Sparse optimiser steps on a table of 200,000 x 64")
    for count in (500, 20_000):
        drawn = zipf_indices(200_000, count)
        for kind, rows in (("repeating", drawn), ("unique", np.unique(drawn))):
            for name in ("Adagrad", "Adam"):
                calls = sparse_contenders(name, normal((200_000, 64)), rows)
                add_race(table, f"{name}, {len(rows):,} {kind} rows", calls)
    return table
