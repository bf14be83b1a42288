"""Pooling and softmax over sequences, beside NumPy, SciPy, PyTorch and one read of the input."""

from functools import partial
from itertools import product

import numpy as np
import scipy.sparse
import torch
from torch.nn.functional import embedding_bag

import seqkern as sk

from ..timing import Call, Table, fastest, race
from ..workloads import lognormal_lengths, normal, zipf_indices


def through_autograd(result: torch.Tensor, inputs: torch.Tensor, grad: np.ndarray) -> Call:
    return partial(torch.autograd.grad, result, inputs, torch.from_numpy(grad), retain_graph=True)


def pool_contenders(x: np.ndarray, offsets: np.ndarray) -> dict[str, list[Call]]:
    """For each operation, seqkern's call and then the peers'. No sequence may be empty."""
    starts, lengths, rows = offsets[:-1], np.diff(offsets), np.arange(len(x))
    weights, grad = normal((len(x),), x.dtype), normal((len(starts), x.shape[1]), x.dtype)
    tx, tstarts, tlengths, trows, tweights = map(
        torch.from_numpy, (x, starts, lengths, rows, weights)
    )
    segments, leaf = partial(torch.segment_reduce, lengths=tlengths), tx.detach().requires_grad_()

    def softmax() -> np.ndarray:
        result = np.exp(x - np.maximum.reduceat(x, starts).repeat(lengths, 0))
        result /= np.add.reduceat(result, starts).repeat(lengths, 0)
        return result

    def torch_softmax() -> torch.Tensor:
        result = (tx - segments(tx, "max").repeat_interleave(tlengths, 0)).exp_()
        return result.div_(segments(result, "sum").repeat_interleave(tlengths, 0))

    def softmax_grad() -> np.ndarray:
        return probs * (x - np.add.reduceat(x * probs, starts).repeat(lengths, 0))

    probs = sk.sequence_softmax(x, offsets)
    calls = {
        f"sequence_pool, {mode}": [
            partial(sk.sequence_pool, x, offsets, mode),
            partial(ufunc.reduceat, x, starts),
            partial(segments, tx, mode),
            partial(embedding_bag, trows, tx, tstarts, mode=mode),
        ]
        for mode, ufunc in (("sum", np.add), ("max", np.maximum))
    }
    return calls | {
        "sequence_pool, weighted": [
            partial(sk.sequence_pool, x, offsets, weights=weights),
            lambda: scipy.sparse.csr_array((weights, rows, offsets)) @ x,
            partial(embedding_bag, trows, tx, tstarts, mode="sum", per_sample_weights=tweights),
        ],
        "sequence_pool_grad, mean": [
            partial(sk.sequence_pool_grad, grad, x, offsets, "mean"),
            lambda: (grad / lengths[:, None].astype(x.dtype)).repeat(lengths, 0),
        ],
        "sequence_pool_grad, max": [
            partial(sk.sequence_pool_grad, grad, x, offsets, "max"),
            through_autograd(segments(leaf, "max"), leaf, grad),
            lambda: (
                (x == np.maximum.reduceat(x, starts).repeat(lengths, 0)) * grad.repeat(lengths, 0)
            ),
        ],
        "sequence_softmax": [partial(sk.sequence_softmax, x, offsets), softmax, torch_softmax],
        "sequence_softmax_grad": [
            partial(sk.sequence_softmax_grad, x, probs, offsets),
            softmax_grad,
        ],
    }


def bag_contenders(
    table: np.ndarray, index: np.ndarray, offsets: np.ndarray
) -> dict[str, list[Call]]:
    ttable, tindex = torch.from_numpy(table), torch.from_numpy(index)
    bag = partial(embedding_bag, offsets=torch.from_numpy(offsets[:-1].astype(index.dtype)))
    leaf, grad = ttable.detach().requires_grad_(), normal((len(offsets) - 1, table.shape[1]))
    grad = grad.astype(table.dtype)
    sparse = through_autograd(bag(tindex, leaf, mode="sum", sparse=True), leaf, grad)
    calls = {
        f"bag, {mode}": [
            partial(sk.sequence_pool, table, offsets, mode, index=index),
            partial(bag, tindex, ttable, mode=mode),
        ]
        for mode in ("sum", "mean", "max")
    }
    gradient = partial(sk.sequence_pool_grad, grad, table, offsets, index=index)
    return calls | {
        "bag's gradient": [gradient, through_autograd(bag(tindex, leaf, mode="sum"), leaf, grad)],
        "bag's sparse gradient": [
            partial(gradient, sparse=True),
            lambda: sparse()[0].coalesce(),
        ],
    }


def race_all(contenders: dict[str, list[Call]]) -> dict[str, dict[str, float]]:
    return {
        name: race({"seqkern": ours, "peer": fastest(peers)}, rounds=1, budget=0.05)
        for name, (ours, *peers) in contenders.items()
    }


def speedups(races: dict[str, dict[str, float]]) -> dict[str, str]:
    return {name: f"{each['peer'] / each['seqkern']:.1f}x" for name, each in races.items()}


def rows(threads: int) -> Table:
    table = Table("Pooling: speed-up over the best of NumPy, SciPy and PyTorch")
    table.note = "A read is the quicker of NumPy's and PyTorch's sums or maxima of the whole array."
    for count, median, width in ((256, 20, 128), (4096, 20, 256), (20_000, 20, 1), (1, 10**5, 50)):
        offsets = sk.offsets_from_lengths(lognormal_lengths(count, median, 0.6, 10**5))
        x = normal((offsets[-1], width))
        races = race_all(pool_contenders(x, offsets))
        read = race({"read": fastest([x.max, torch.from_numpy(x).sum])}, rounds=1)["read"]
        pools = [races[f"sequence_pool, {mode}"]["seqkern"] for mode in ("sum", "max", "weighted")]
        reads = {"reads: sum, max, weighted": ", ".join(f"{each / read:.2f}" for each in pools)}
        table.rows.append({"case": f"{count} sequences, {x.shape}"} | reads | speedups(races))
    return table


def bags(threads: int) -> Table:
    table, rng = Table("Embedding bags: speed-up over PyTorch"), np.random.default_rng(0)
    offsets = sk.offsets_from_lengths(lognormal_lengths(2048, 20, 0.6, 200))
    for (size, width), zipf in product(((2000, 16), (50_000, 100), (200_000, 128)), (0, 1)):
        index = zipf_indices(size, offsets[-1]) if zipf else rng.integers(0, size, offsets[-1])
        races = race_all(bag_contenders(normal((size, width)), index, offsets))
        case = f"{size:,} x {width}, {'Zipf' if zipf else 'uniform'}"
        table.rows.append({"case": case} | speedups(races))
    return table
