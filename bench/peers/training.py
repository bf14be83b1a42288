"""Training, forward plus backward, beside PyTorch and JAX. Preparing the weights counts."""

import ctypes
import os
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

import seqkern.torch

from ..peak import Peak
from ..timing import Call, Table, fastest, geometric_mean, race
from ..workloads import RAGGED, WORKLOADS, Workload, flop_of, gru_weights, normal
from .recurrent import bucketings, packed, torch_layer, training_step


def through_module(module: torch.nn.GRU, batches: list[torch.Tensor | PackedSequence]) -> Call:
    def rows(batch: torch.Tensor | PackedSequence) -> torch.Tensor:
        return batch.data if isinstance(batch, PackedSequence) else batch

    inputs = [rows(batch).requires_grad_() for batch in batches]
    width = (1 + module.bidirectional) * module.hidden_size
    upstream = [torch.randn(*x.shape[:-1], width, dtype=x.dtype) for x in inputs]
    wanted = [*inputs, *module.parameters()]
    return lambda: torch.autograd.grad([rows(module(b)[0]) for b in batches], wanted, upstream)


def jax_scan(weights: list[np.ndarray], x: np.ndarray) -> Call:
    import jax
    import jax.numpy as jnp

    def run(x: jax.Array, w: jax.Array, u: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
        def step(h: jax.Array, projected: jax.Array) -> tuple[jax.Array, jax.Array]:
            (xr, xz, xn), (hr, hz, hn) = jnp.split(projected, 3), jnp.split(u @ h + c, 3)
            z = jax.nn.sigmoid(xz + hz)
            h = z * h + (1 - z) * jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn)
            return h, h

        return jax.lax.scan(step, jnp.zeros(u.shape[1]), x @ w.T + b)[1]

    gradients: Callable[..., object] = jax.jit(lambda grad, *a: jax.vjp(run, *a)[1](grad))
    arrays = [jnp.asarray(a) for a in (normal((len(x), weights[1].shape[1])), x, *weights)]
    jax.block_until_ready(gradients(*arrays))
    return lambda: jax.block_until_ready(gradients(*arrays))


def keep_freed_memory() -> None:
    """Stop glibc from returning memory to the system, to be faulted in again at the next step."""
    trim_threshold, mmap_max = -1, -4  # mallopt's names for them
    ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
    ctypes.CDLL(None).mallopt(mmap_max, 0)


def batches(threads: int, cell: str = "GRU", trimming: bool = True) -> Table:
    if not trimming:
        keep_freed_memory()
    # XLA has no thread setting, and takes every core it may run on.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    peak, table = Peak(threads), Table(f"{cell} training" + " without trimming" * (not trimming))
    in_torch = {}
    for name, workload in WORKLOADS.items():
        weights, x, offsets = workload.build(cell=cell)
        theirs, ours = torch_layer(weights), torch_layer(weights, getattr(seqkern.torch, cell))
        padded = ([torch.tensor(rows) for rows, _ in each] for each in bucketings(x, offsets))
        calls = {
            "seqkern": training_step(weights, x, offsets),
            "seqkern.torch": through_module(ours, [packed(x, offsets)]),
            "PyTorch": fastest(through_module(theirs, b) for b in [[packed(x, offsets)], *padded]),
        }
        if workload.batch == 1 and cell == "GRU":
            calls["JAX"] = jax_scan(weights, x)
        seconds = race(calls, rounds=3)
        in_torch[name] = seconds["PyTorch"] / seconds["seqkern.torch"]
        more = {"seqkern.torch's": f"{in_torch[name]:.2f}x"}
        more["of peak"] = peak.share(3 * flop_of(weights, x), seconds["seqkern"])
        table.add(name, seconds, **more)
    means = [geometric_mean(each[name] for name in RAGGED) for each in (table.speedups, in_torch)]
    table.note = "The geometric means over the five ragged workloads are {:.2f}x and {:.2f}x."
    table.note = table.note.format(*means)
    return table


lstm_batches = partial(batches, cell="LSTM")
untrimmed = partial(batches, trimming=False)
lstm_untrimmed = partial(batches, cell="LSTM", trimming=False)


def small_calls(threads: int) -> Table:
    table = Table("seqkern.torch.GRU on small inputs (steps x batch x width)")
    for steps, batch, width in ((1, 1, 16), (1, 1, 256), (1, 6, 256), (1, 32, 512), (10, 4, 100)):
        weights, x = gru_weights(width, width), torch.randn(steps, batch, width)
        kinds = {"seqkern": seqkern.torch.GRU, "PyTorch": torch.nn.GRU}
        modules = {name: torch_layer(weights, kind) for name, kind in kinds.items()}
        case = f"{steps} x {batch} x {width}"
        with torch.inference_mode():
            table.add(case, race({name: partial(m, x) for name, m in modules.items()}, rounds=2))
        calls = {name: through_module(m, [x]) for name, m in modules.items()}
        table.add(f"{case}, with gradients", race(calls, rounds=2))
    return table


def scaling(threads: int) -> Table:
    table = Table("Training time per row, 16 sequences, 64 to 64")
    for length in (50, 500, 5000):
        weights, x, offsets = Workload(16, length, 0.3, 3 * length, 64, 64).build()
        calls = {"seqkern": training_step(weights, x, offsets)}
        if length <= 500:
            calls["PyTorch, packed"] = through_module(torch_layer(weights), [packed(x, offsets)])
        times = {name: f"{t / len(x) * 1e6:.2f} µs" for name, t in race(calls, rounds=2).items()}
        table.rows.append({"median length": str(length), **times})
    return table
