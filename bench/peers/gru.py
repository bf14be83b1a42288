"""GRU inference beside PyTorch and ONNX Runtime."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from torch.nn.utils.rnn import PackedSequence

import seqkern as sk

from ..timing import Call, Table, fastest, fma_peak, geometric_mean, race
from ..workloads import RAGGED, WIDTHS, WORKLOADS, Workload, gru_weights, normal

Bucket = tuple[np.ndarray, np.ndarray]


def torch_gru(weights: list[np.ndarray], kind: type = torch.nn.GRU) -> torch.nn.Module:
    module = kind(weights[0].shape[1], weights[1].shape[1], dtype=torch.tensor(weights[0]).dtype)
    for parameter, value in zip(module.parameters(), weights, strict=True):
        parameter.data = torch.tensor(value)
    return module


def onnx_model(weights: list[np.ndarray], stepping: bool = False) -> bytes:
    def reorder(array: np.ndarray) -> np.ndarray:
        reset, update, candidate = np.split(array, 3)
        return np.concatenate([update, reset, candidate])[None]

    w, r, *biases = map(reorder, weights)
    stored = {"W": w, "R": r, "B": np.concatenate(biases, axis=1)}
    extra = ["", "h0"] if stepping else ["lengths"]
    outputs = ["", "h"] if stepping else ["y", "h"]
    node = helper.make_node(
        "GRU", ["x", *stored, *extra], outputs, hidden_size=r.shape[2], linear_before_reset=1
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


def onnx_session(
    weights: list[np.ndarray], threads: int, stepping: bool = False
) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(onnx_model(weights, stepping), options)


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


def float_peers(
    weights: list[np.ndarray], x: np.ndarray, offsets: np.ndarray, threads: int
) -> tuple[dict[str, Call], dict[str, np.ndarray]]:
    """Each peer's fastest way to run the batch, and its last states. Batching is not timed."""
    module, session = torch_gru(weights), onnx_session(weights, threads)
    options = list(bucketings(x, offsets))

    @torch.inference_mode()
    def run_torch(inputs: list[object]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return [module(each) for each in inputs]

    def run_onnx(buckets: list[Bucket]) -> list[list[np.ndarray]]:
        return [session.run(None, {"x": rows, "lengths": lengths}) for rows, lengths in buckets]

    torch_inputs = [[packed(x, offsets)], *([torch.tensor(b[0]) for b in bs] for bs in options)]
    calls = {
        "PyTorch": fastest(partial(run_torch, inputs) for inputs in torch_inputs),
        "ONNX Runtime": fastest(partial(run_onnx, buckets) for buckets in options),
    }
    states = {
        "PyTorch": run_torch(torch_inputs[0])[0][1][0].numpy(),
        "ONNX Runtime": last_states(run_onnx(options[0]), offsets),
    }
    return calls, states


def exact_states(weights: list[np.ndarray], x: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    with torch.inference_mode():
        module = torch_gru([w.astype(np.float64) for w in weights])
        return module(packed(x.astype(np.float64), offsets))[1][0].numpy()


def batch_table(title: str, workloads: dict[str, Workload], threads: int) -> Table:
    peak = fma_peak(threads)
    table = Table(title, note=f"The measured FMA peak is {peak / 1e9:.0f} GFLOP/s.")
    for name, workload in workloads.items():
        weights, x, offsets = workload.build()
        gru = sk.GRU(*weights)
        calls, states = float_peers(weights, x, offsets, threads)
        seconds = race({"seqkern": partial(gru, x, offsets), **calls})
        exact = exact_states(weights, x, offsets)
        errors = [abs(h - exact).max() for h in (gru(x, offsets).h, *states.values())]
        share = len(x) * workload.flop_per_row / peak / seconds["seqkern"]
        more = {"of peak": f"{share:.0%}", "errors": ", ".join(f"{e:.0e}" for e in errors)}
        table.add(name, seconds, **more)
    return table


def batches(threads: int) -> Table:
    table = batch_table("GRU inference", WORKLOADS, threads)
    mean = geometric_mean(table.speedups[name] for name in RAGGED)
    table.note += f" The geometric mean over the five ragged workloads is {mean:.2f}x."
    return table


def widths(threads: int) -> Table:
    return batch_table("GRU inference by width", WIDTHS, threads)


def steps(threads: int) -> Table:
    table = Table("One step of one sequence")
    for hidden in (8, 24, 48, 64, 128, 256):
        weights = gru_weights(hidden, hidden)
        x, h = normal((2, hidden))
        gru, session = sk.GRU(*weights), onnx_session(weights, threads, stepping=True)
        cell = torch_gru(weights, torch.nn.GRUCell)
        calls = {
            "seqkern": partial(gru.step, x, h),
            "PyTorch": partial(cell, torch.tensor(x[None]), torch.tensor(h[None])),
            "ONNX Runtime": partial(session.run, None, {"x": x[None, None], "h0": h[None, None]}),
        }
        with torch.inference_mode():
            table.add(f"H = {hidden}", race(calls))
    return table
