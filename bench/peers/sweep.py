"""Seeded random shapes for the public functions, each beside a peer. It lists the worst cases."""

import os
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

import seqkern as sk
from seqkern import bitcode, hsoftmax

from ..timing import SETTLE_SECONDS, Call, Table, best_seconds, duration, geometric_mean
from ..workloads import gru_weights, normal
from .gru import onnx_session, packed, torch_gru
from .indexing import contenders
from .layout import numpy_reverse
from .training import through_module

CASES = int(os.environ.get("SWEEP_CASES", 30))  # per family
SEED = int(os.environ.get("SWEEP_SEED", 0))

# A description, seqkern's call, and the peers' calls.
Case = tuple[str, Call, list[Call]]
Rng = np.random.Generator


def spread(rng: Rng, high: float) -> int:
    """From 1 to `high`, with each order of magnitude equally likely."""
    return int(np.exp(rng.uniform(0, np.log(max(1, high) + 1))))


def draw_offsets(rng: Rng, most_rows: float, longest: int) -> tuple[str, np.ndarray]:
    batch = spread(rng, min(10**5, most_rows))
    mean = spread(rng, min(longest, most_rows / batch))
    kind = rng.choice(["equal", "uneven", "one long"])
    lengths = np.full(batch, mean) if kind == "equal" else rng.integers(1, mean + 1, batch)
    if kind == "one long":
        lengths[0] = min(longest, most_rows)
    return f"{batch} sequences, {lengths.sum()} rows ({kind})", sk.offsets_from_lengths(lengths)


def draw_rows(rng: Rng, rows: int, width: int, dtype: str) -> tuple[str, np.ndarray]:
    x, form = normal((rows, width), dtype), rng.choice(["", "", ", strided", ", subnormal"])
    if form == ", subnormal":
        x *= np.finfo(dtype).tiny / 8
    return dtype + form, np.repeat(x, 2, axis=1)[:, ::2] if form == ", strided" else x


def gru_case(rng: Rng, threads: int) -> Case:
    inputs, hidden, dtype = spread(rng, 1024), spread(rng, 1024), rng.choice(["float32", "float64"])
    weights = gru_weights(inputs, hidden, dtype)[
        : rng.choice([2, 4])
    ]  # without biases, states decay
    full = [*weights, *[np.zeros(3 * hidden, dtype)] * (4 - len(weights))]
    batch, offsets = draw_offsets(rng, min(10**5, 1e8 / hidden / (inputs + hidden + 50)), 300)
    form, x = draw_rows(rng, offsets[-1], inputs, dtype)
    gru, module, sequences = sk.GRU(*weights), torch_gru(full), packed(x.copy(), offsets)
    name = f"{inputs} to {hidden}, {batch}, {form}"
    if rng.random() < 0.3:
        grad = normal((len(x), hidden), dtype)
        peer = through_module(module, [sequences])
        return f"vjp, {name}", lambda: sk.GRU(*weights).vjp(x, offsets).backward(grad), [peer]
    peers = [torch.inference_mode()(partial(module, sequences))]
    lengths = np.diff(offsets).astype(np.int32)
    if dtype == "float32" and lengths.max() * len(lengths) < 4 * len(x):
        feed = {"x": sk.pad(x, offsets).swapaxes(0, 1).copy(), "lengths": lengths}
        peers.append(partial(onnx_session(full, threads).run, None, feed))
    return f"GRU, {name}", partial(gru, x, offsets), peers


def layout_case(rng: Rng, _: int) -> Case:
    width = spread(rng, 1024)
    batch, offsets = draw_offsets(rng, 2e6 / width, 3000)
    form, x = draw_rows(rng, offsets[-1], width, rng.choice(["float32", "float64"]))
    lengths, name = np.diff(offsets), f"{width} columns, {batch}, {form}"
    kind = rng.choice(["sequence_reverse", "to_time_major", "concat", "pad", "unpad"])
    if kind == "concat":
        parts = sk.split(x, offsets)
        return (
            f"concat, {name}",
            partial(sk.concat, parts),
            [lambda: (np.concatenate(parts), np.cumsum([0, *map(len, parts)]))],
        )

    def time_major() -> np.ndarray:
        order = np.argsort(-lengths, kind="stable")
        ranks, steps = np.argsort(order), np.arange(len(x)) - np.repeat(offsets[:-1], lengths)
        result = np.empty_like(x)
        result[np.cumsum([0, *np.bincount(steps)])[steps] + np.repeat(ranks, lengths)] = x
        return result

    def used() -> np.ndarray:
        return np.arange(lengths.max()) < lengths[:, None]

    def pad() -> np.ndarray:
        padded = np.zeros((len(lengths), lengths.max(), width), x.dtype)
        padded[used()] = x
        return padded

    if kind == "to_time_major":
        return f"{kind}, {name}", partial(sk.to_time_major, x, offsets), [time_major]
    if kind == "sequence_reverse" or len(lengths) * lengths.max() * width > 2e7:
        calls = [partial(call, x, offsets) for call in (sk.sequence_reverse, numpy_reverse)]
        return f"sequence_reverse, {name}", calls[0], calls[1:]
    if kind == "pad":
        return f"pad, {name}", partial(sk.pad, x, offsets), [pad]
    padded = pad()
    return f"unpad, {name}", partial(sk.unpad, padded, lengths), [lambda: padded[used()]]


def gather_case(rng: Rng, _: int) -> Case:
    width, axis, kind = spread(rng, 1024), int(rng.random() < 0.3), rng.choice(["int32", "int64"])
    size, count = spread(rng, 4e6 / width), spread(rng, min(10**5, 2e6 / width))
    shape, index = (width + 1, size + 1) if axis else (size, width), rng.integers(0, size, count)
    operation = rng.choice(["gather", "gather_grad", "scatter_add"])
    ours, *peers = contenders(shape, index.astype(kind), axis)[operation]
    return f"{operation}, {count} {kind} into axis {axis} of {shape}", ours, peers


def tree_case(rng: Rng, _: int) -> Case:
    width, dtype = spread(rng, 1024), rng.choice(["float32", "float64"])
    classes, kind = 1 + spread(rng, 4e6 / width), rng.choice(["loss", "mul", "log_probs", "topk"])
    work = 20 * (width + 20) if kind in ("loss", "mul") else classes * (width + 100) / 10
    samples = spread(rng, min(10**5, 2e7 / work))
    tree = sk.CodeTree.huffman(rng.zipf(1.3, classes) % 10**6 + 1)
    (form, x), weight = draw_rows(rng, samples, width, dtype), normal((classes, width), dtype)
    name = f"{kind}, {classes} classes, {samples} x {width}, {form}"
    tx, tw = torch.from_numpy(x), torch.from_numpy(weight)
    if kind == "log_probs":
        ours = partial(hsoftmax.log_probs, x, tree, weight)
        return f"{name}; a dense softmax", ours, [lambda: (tx @ tw.T).log_softmax(1)]
    if kind == "topk":
        k = spread(rng, min(classes, 100))
        ours = partial(hsoftmax.topk, x, tree, weight, k=k)
        return (
            f"{name}, k = {k}; a dense softmax",
            ours,
            [lambda: (tx @ tw.T).log_softmax(1).topk(k)],
        )
    paths = tree.paths(rng.integers(0, classes, samples))
    nodes, tmat = paths.path_table.clip(0), np.zeros((samples, paths.width), dtype)

    def logits() -> np.ndarray:
        return weight[nodes] @ x[:, :, None]

    if kind == "mul":
        return name, partial(bitcode.mul, tmat, paths, weight, x), [logits]
    return (
        name,
        partial(hsoftmax.loss, x, paths, weight),
        [lambda: np.logaddexp(0, logits()).sum(1)],
    )


FAMILIES: dict[str, Callable[[Rng, int], Case]] = {
    "GRU": gru_case,
    "layout": layout_case,
    "gather": gather_case,
    "tree": tree_case,
}


def worst(threads: int) -> Table:
    results, means = [], []
    for number, (family, draw) in enumerate(FAMILIES.items()):
        for case in range(CASES):
            name, ours, peers = draw(np.random.default_rng([SEED, number, case]), threads)
            time.sleep(SETTLE_SECONDS * (threads > 1))
            mine, *theirs = (best_seconds(call, 0.02) for call in (ours, *peers))
            results.append((min(theirs) / mine, name, mine, min(theirs)))
        means.append(f"{family} {geometric_mean(r[0] for r in results[-CASES:]):.1f}x")
    table = Table(f"The ten worst of {len(results)} random cases")
    for speedup, name, mine, peer in sorted(results)[:10]:
        times = {"seqkern": duration(mine), "best peer": duration(peer)}
        table.rows.append({"case": name, **times, "speed-up": f"{speedup:.2f}x"})
    table.note = f"Geometric means: {', '.join(means)}."
    return table
