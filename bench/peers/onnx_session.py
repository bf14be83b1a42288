"""Whole trained models in seqkern's session, beside the unchanged program in ONNX Runtime."""

import json
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import onnx
import onnxruntime
from onnxruntime.quantization import quantize_dynamic

import seqkern as sk
import seqkern.onnx

from ..timing import Table, duration, race
from . import speech_models as models

PLAIN, PRECISIONS = "ONNX Runtime", {"float32": "full", "int16": "int16", "int8": "int8"}
THEIR_INT8 = "its own int8"
TIMED_FRAMES = 20
MAKERS = (
    *(models.pyannote, models.nsnet2, models.nsnet2_frames, models.gtcrn_frames),
    *(models.silero_frames, models.silero, models.deepfilternet_frames, models.nakdimon),
)


def options(threads: int) -> onnxruntime.SessionOptions:
    chosen = onnxruntime.SessionOptions()
    chosen.intra_op_num_threads = threads
    return chosen


def many_turns(calls: dict[str, partial], threads: int) -> dict[str, float]:
    """ONNX Runtime's median time, and each other's by its median ratio to that within a round.

    To tell 2% apart, the rounds are shorter than the swings of a shared machine.
    """
    settle = 0.04 * (threads > 1)  # for the pool before to stop spinning
    rounds = [race(calls, rounds=1, budget=0.02, settle=settle) for _ in range(15)]
    usual = median(each[PLAIN] for each in rounds)
    return {name: usual * median(each[name] / each[PLAIN] for each in rounds) for name in calls}


def recurrent_share(case: models.Case, threads: int) -> str:
    """Of the time in ONNX Runtime's nodes, by its own profiler."""
    with tempfile.TemporaryDirectory() as folder:
        chosen = options(threads)
        chosen.enable_profiling, chosen.profile_file_prefix = True, str(Path(folder, "profile"))
        session = onnxruntime.InferenceSession(case.model, chosen)
        for _ in range(5):
            case.run(session, 4)
        events = json.loads(Path(session.end_profiling()).read_text("utf-8"))
    best: dict[tuple[str, str], int] = {}
    for event in events:
        if event["name"].endswith("_kernel_time"):
            node = event["args"]["op_name"], event["name"]
            best[node] = min(best.get(node, event["dur"]), event["dur"])
    times: Counter[str] = Counter()
    for (operator, _), microseconds in best.items():
        times[operator] += microseconds * (operator != "If")  # its nodes count on their own
    recurrent = times["GRU"] + times["LSTM"]
    return f"{recurrent / times.total():.0%}" if recurrent else "no node"


def their_int8(case: models.Case, threads: int) -> onnxruntime.InferenceSession | None:
    """ONNX Runtime's dynamic quantisation, of the operators that it speeds up, if it runs."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            quantize_dynamic(
                onnx.load_from_string(case.model),
                path := Path(folder, "int8.onnx"),
                op_types_to_quantize=["MatMul", "LSTM"],
                extra_options={"EnableSubgraph": True},
            )
            case.run(session := onnxruntime.InferenceSession(path, options(threads)), 1)
        except Exception:  # its errors have no base class of their own
            return None
    return session


def making_sessions(threads: int) -> Table:
    table = Table("Making another session of the same model")
    kinds = {"seqkern": seqkern.onnx.InferenceSession, PLAIN: onnxruntime.InferenceSession}
    for case in (make() for make in MAKERS):
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "model.onnx")).write_bytes(case.model)
            calls = {name: partial(kind, path, options(threads)) for name, kind in kinds.items()}
            start = time.perf_counter()
            calls["seqkern"]()
            first = duration(time.perf_counter() - start)
            table.add(case.name, race(calls), first=first)
    return table


def whole_models(threads: int) -> Table:
    table = Table("Whole ONNX models")
    table.note = (
        "Speed-up over ONNX Runtime, and in brackets the largest error on 10 s of speech: in "
        "probabilities or gains, and for GTCRN and DeepFilterNet3 relative to the peak."
    )
    for case in (make() for make in MAKERS):
        sessions = {PLAIN: onnxruntime.InferenceSession(case.model, options(threads))} | {
            name: seqkern.onnx.InferenceSession(case.model, options(threads), precision=precision)
            for name, precision in PRECISIONS.items()
        }
        if quantised := their_int8(case, threads):
            sessions[THEIR_INT8] = quantised
        results = {name: case.scale(np.array(case.run(each))) for name, each in sessions.items()}
        calls = {name: partial(case.run, each, TIMED_FRAMES) for name, each in sessions.items()}
        seconds = many_turns(calls, threads)
        row = {"case": case.name, "recurrent share": recurrent_share(case, threads)}
        row[PLAIN] = duration(seconds[PLAIN] / min(TIMED_FRAMES, len(case.calls)))
        row |= dict.fromkeys([*PRECISIONS, THEIR_INT8], "fails")
        for name in sessions.keys() - {PLAIN}:
            error = np.abs(results[name] - results[PLAIN]).max()
            row[name] = f"{seconds[PLAIN] / seconds[name]:.2f}x ({error:.0e})"
        table.rows.append(row)
    return table


class NSNet2:
    """The model in seqkern's own layers."""

    def __init__(self, model: bytes, precision: str) -> None:
        graph = onnx.load_from_string(model).graph
        stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
        weights, biases = (
            [stored[node.input[1]] for node in graph.node if node.op_type == operator]
            for operator in ("MatMul", "Add")
        )
        self.first, *self.rest = (
            sk.Dense(weight.T, bias, activation=activation, precision=precision)
            for weight, bias, activation in zip(
                weights, biases, ["relu"] * 3 + ["sigmoid"], strict=True
            )
        )
        layers = [stack.layers[0] for stack in sk.convert.from_onnx(model).values()]
        self.gru = sk.GRUStack(layers).with_precision(precision)

    def run(self, frames: list[np.ndarray]) -> list[np.ndarray]:
        gains, h = [], np.zeros((2, self.gru.hidden_size), np.float32)
        for frame in frames:
            x = self.gru.step(self.first(frame), h, out=h)[-1]
            for dense in self.rest:
                x = dense(x)
            gains.append(x)
        return gains


def nsnet2_frame(threads: int) -> Table:
    case = models.nsnet2_frames()
    session = onnxruntime.InferenceSession(case.model, options(threads))
    frames = [feeds["input"].ravel() for feeds in case.calls]
    ours = {name: NSNet2(case.model, precision) for name, precision in PRECISIONS.items()}
    calls = {name: partial(each.run, frames[:TIMED_FRAMES]) for name, each in ours.items()}
    seconds = many_turns(calls | {PLAIN: partial(case.run, session, TIMED_FRAMES)}, threads)
    expected = np.reshape(case.run(session), (len(frames), -1))
    table = Table("An NSNet2 frame, written with GRUStack and Dense")
    table.note = (
        "ONNX Runtime runs in float32. The error is the largest in a gain on 10 s of speech."
    )
    for name, each in ours.items():
        pair = {"seqkern": seconds[name] / TIMED_FRAMES, PLAIN: seconds[PLAIN] / TIMED_FRAMES}
        table.add(name, pair, error=f"{np.abs(each.run(frames) - expected).max():.0e}")
    return table
