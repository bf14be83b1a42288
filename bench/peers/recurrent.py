"""Recurrent inference beside PyTorch and ONNX Runtime."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from torch.nn.utils.rnn import PackedSequence

import seqkern as sk

from ..peak import Peak
from ..timing import Call, Table, duration, fastest, geometric_mean, race
from ..workloads import (
    CELLS,
    RAGGED,
    WIDTHS,
    WORKLOADS,
    Workload,
    cell_of,
    cell_weights,
    flop_of,
    layer_of,
    normal,
)

Bucket = tuple[np.ndarray, np.ndarray]
# A library's fastest way to run a batch, and its last states. Batching is not timed.
Peer = tuple[Call, np.ndarray]
ONNX_GATE_ORDER = {"GRU": [1, 0, 2], "LSTM": [0, 3, 1, 2]}


def torch_layer(weights: list[np.ndarray], kind: type | None = None) -> torch.nn.Module:
    kind = kind or getattr(torch.nn, cell_of(weights))
    module = kind(weights[0].shape[1], weights[1].shape[1], dtype=torch.tensor(weights[0]).dtype)
    for parameter, value in zip(module.parameters(), weights, strict=True):
        parameter.data = torch.tensor(value)
    return module


def last_h(result: tuple[Any, Any]) -> np.ndarray:
    """From one layer's result, ours or PyTorch's."""
    h = np.asarray(result[1][0] if isinstance(result[1], tuple) else result[1])
    return h.reshape(-1, h.shape[-1])


def onnx_model(weights: list[np.ndarray], stepping: bool = False) -> bytes:
    cell = cell_of(weights)

    def reorder(array: np.ndarray) -> np.ndarray:
        blocks = np.split(array, CELLS[cell])
        return np.concatenate([blocks[i] for i in ONNX_GATE_ORDER[cell]])[None]

    w, r, *biases = map(reorder, weights)
    stored, states = {"W": w, "R": r, "B": np.concatenate(biases, axis=1)}, "hc"[: CELLS[cell] - 2]
    extra = ["", *(f"{name}0" for name in states)] if stepping else ["lengths"]
    outputs = ["", *states] if stepping else ["y", "h"]
    options = {"linear_before_reset": 1} if cell == "GRU" else {}
    node = helper.make_node(
        cell, ["x", *stored, *extra], outputs, "layer", hidden_size=r.shape[2], **options
    )

    def values(names: list[str]) -> list[object]:
        kinds = {"lengths": TensorProto.INT32}
        shapes = {"x": ["steps", "batch", w.shape[2]], "lengths": ["batch"]}
        return [
            helper.make_tensor_value_info(
                name, kinds.get(name, TensorProto.FLOAT), shapes.get(name)
            )
            for name in filter(None, names)
        ]

    initializers = [numpy_helper.from_array(array, name) for name, array in stored.items()]
    graph = helper.make_graph([node], "gru", values(["x", *extra]), values(outputs), initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    return model.SerializeToString()


def onnx_session(model: bytes, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options)


def bucketings(x: np.ndarray, offsets: np.ndarray) -> Iterator[list[Bucket]]:
    """The batch as length-sorted, padded, time-major buckets, for each bucket size worth trying."""
    sequences = sorted(sk.split(x, offsets), key=len, reverse=True)
    for size in sorted({min(size, len(sequences)) for size in (8, 16, 32, 64, 128, 256, 512)}):
        groups = (sk.concat(sequences[i : i + size]) for i in range(0, len(sequences), size))
        yield [
            (sk.pad(*group).swapaxes(0, 1).copy(), np.diff(group.offsets).astype(np.int32))
            for group in groups
        ]


def last_states(results: list[list[np.ndarray]], offsets: np.ndarray) -> np.ndarray:
    """From an ONNX model's y for each bucket. OpenVINO's own h runs on through the padding."""
    rows = [sequence for y, _ in results for sequence in y[:, 0].swapaxes(0, 1)]
    lengths = np.diff(offsets)
    ranks = np.argsort(np.argsort(-lengths, kind="stable"))
    return np.array([rows[rank][length - 1] for rank, length in zip(ranks, lengths, strict=True)])


def packed(x: np.ndarray, offsets: np.ndarray) -> PackedSequence:
    # pack_sequence would pad on the way, which one long sequence among many makes impossible.
    rows, steps, order = map(torch.tensor, sk.to_time_major(x, offsets))
    return PackedSequence(rows, steps.diff(), order)


@torch.inference_mode()
def run_each(module: torch.nn.Module, batches: list[object]) -> list[tuple[Any, Any]]:
    return [module(batch) for batch in batches]


def torch_peer(module: torch.nn.Module, x: np.ndarray, offsets: np.ndarray) -> Peer:
    whole = [packed(x, offsets)]
    padded = ([torch.tensor(rows) for rows, _ in each] for each in bucketings(x, offsets))
    call = fastest(partial(run_each, module, batches) for batches in [whole, *padded])
    return call, last_h(run_each(module, whole)[0])


def onnx_peer(model: bytes, x: np.ndarray, offsets: np.ndarray, threads: int) -> Peer:
    session, options = onnx_session(model, threads), list(bucketings(x, offsets))

    def run(buckets: list[Bucket]) -> list[list[np.ndarray]]:
        return [session.run(None, {"x": rows, "lengths": lengths}) for rows, lengths in buckets]

    call = fastest(partial(run, buckets) for buckets in options)
    return call, last_states(run(options[0]), offsets)


def float_peers(
    weights: list[np.ndarray], x: np.ndarray, offsets: np.ndarray, threads: int
) -> dict[str, Peer]:
    return {
        "PyTorch": torch_peer(torch_layer(weights), x, offsets),
        "ONNX Runtime": onnx_peer(onnx_model(weights), x, offsets, threads),
    }


def exact_states(weights: list[np.ndarray], x: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    module = torch_layer([w.astype(np.float64) for w in weights])
    return last_h(run_each(module, [packed(x.astype(np.float64), offsets)])[0])


def batch_table(title: str, cell: str, workloads: dict[str, Workload], threads: int) -> Table:
    peak, table = Peak(threads), Table(title)
    for name, workload in workloads.items():
        weights, x, offsets = workload.build(cell=cell)
        layer, peers = layer_of(weights), float_peers(weights, x, offsets, threads)
        calls = {"seqkern": partial(layer, x, offsets)} | {k: v[0] for k, v in peers.items()}
        calls["PyTorch, packed"] = partial(run_each, torch_layer(weights), [packed(x, offsets)])
        seconds, exact = race(calls), exact_states(weights, x, offsets)
        states = last_h(layer(x, offsets)), *(state for _, state in peers.values())
        errors = ", ".join(f"{abs(h - exact).max():.0e}" for h in states)
        # A step from a zero state needs no recurrent product.
        flop = flop_of(weights, x) - 2 * workload.batch * weights[1].size
        table.add(name, seconds, **{"of peak": peak.share(flop, seconds["seqkern"])}, errors=errors)
    table.note = f"The measured multiply-add peak is {peak.flops / 1e9:.0f} GFLOP/s."
    return table


def batches(threads: int, cell: str = "GRU") -> Table:
    table = batch_table(f"{cell} inference", cell, WORKLOADS, threads)
    mean = geometric_mean(table.speedups[name] for name in RAGGED)
    ragged = [table.seconds[name] for name in RAGGED]
    over_packed = geometric_mean(each["PyTorch, packed"] / each["seqkern"] for each in ragged)
    table.note += (
        f" The geometric mean over the five ragged workloads is {mean:.2f}x,"
        f" and {over_packed:.2f}x against PyTorch's packed input."
    )
    return table


lstm_batches = partial(batches, cell="LSTM")


def widths(threads: int) -> Table:
    return batch_table("GRU inference by width", "GRU", WIDTHS, threads)


def rates(threads: int) -> Table:
    """No peers: both cells beside each other, and narrow layers beside wide ones."""
    table = Table("GFLOP/s")
    for name, workload in (WORKLOADS | WIDTHS).items():
        calls, flop = {}, {}
        for cell in CELLS:
            weights, x, offsets = workload.build(cell=cell)
            calls[cell] = partial(layer_of(weights), x, offsets)
            calls[f"{cell}, int8"] = partial(layer_of(weights, "int8"), x, offsets)
            calls[f"{cell}, training"] = training_step(weights, x, offsets)
            flop |= {key: flop_of(weights, x) for key in calls.keys() - flop.keys()}
            flop[f"{cell}, training"] *= 3
        seconds = race(calls, rounds=3, budget=0.04, settle=0)
        table.rows.append({"case": name} | {k: f"{flop[k] / seconds[k] / 1e9:.0f}" for k in calls})
    return table


def training_step(weights: list[np.ndarray], x: np.ndarray, offsets: np.ndarray) -> Call:
    """Forward and backward. Preparing the weights counts."""
    grad_y = normal((len(x), weights[1].shape[1]), x.dtype)
    return lambda: layer_of(weights).vjp(x, offsets).backward(grad_y)


def step_calls(weights: list[np.ndarray], x: np.ndarray, h: np.ndarray, threads: int) -> dict:
    """For (B, E) rows. An LSTM takes `h` for both its states."""
    cell = cell_of(weights)
    state, tensor = (h, torch.from_numpy(h))
    feed = {"x": x[None], "h0": h[None]}
    if cell == "LSTM":
        state, tensor, feed["c0"] = (h, h), (tensor, tensor), h[None]
    module = torch_layer(weights, getattr(torch.nn, f"{cell}Cell")).requires_grad_(False)
    calls = {
        "seqkern": partial(layer_of(weights).step, x, state),
        "PyTorch": partial(module, torch.from_numpy(x), tensor),
    }
    if x.dtype == np.float32:
        session = onnx_session(onnx_model(weights, stepping=True), threads)
        calls["ONNX Runtime"] = partial(session.run, None, feed)
    return calls


def steps(threads: int) -> Table:
    table = Table("One step of one sequence")
    for cell, hidden in itertools.product(CELLS, (8, 48, 128, 256)):
        calls = step_calls(cell_weights(cell, hidden, hidden), *normal((2, 1, hidden)), threads)
        table.add(f"{cell}, H = {hidden}", race(calls, rounds=3))
    return table


def streams(threads: int) -> Table:
    table = Table("step_streams among 10,000 stored states, beside step on as many rows")
    for cell, hidden, rows in itertools.product(CELLS, (32, 128), (1, 32, 1000)):
        layer, x = layer_of(cell_weights(cell, hidden, hidden)), normal((rows, hidden))
        chosen = np.random.default_rng(0).integers(0, 10_000, rows)
        calls = {
            "step_streams": partial(
                layer.step_streams, x, layer.final_state(normal((10_000, 1, hidden))), chosen
            ),
            "step": partial(layer.step, x, layer.final_state(x[:, None])),
        }
        seconds = race(calls, rounds=3, budget=0.04, settle=0)
        row = {"case": f"{cell}, H = {hidden}, {rows} rows"}
        row |= {name: duration(value) for name, value in seconds.items()}
        table.rows.append(row | {"ratio": f"{seconds['step_streams'] / seconds['step']:.2f}"})
    return table
