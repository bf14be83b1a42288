"""The integer precisions: speed beside the peers, and error on trained models."""

import sys
import tempfile
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import torch

import seqkern as sk
from examples import chinese_tagger, g2p

from ..timing import Table, duration, fastest, geometric_mean, race
from ..workloads import RAGGED, WORKLOADS, layer_of
from .examples import english_words
from .recurrent import (
    Bucket,
    Peer,
    bucketings,
    exact_states,
    float_peers,
    last_h,
    last_states,
    onnx_model,
    onnx_peer,
    torch_layer,
    torch_peer,
)
from .tagger import sentences

INTEGERS = ("int16", "int8")


def rms(got: np.ndarray, exact: np.ndarray) -> str:
    return f"{np.sqrt(np.mean((got - exact) ** 2)):.1e}"


def quantized_torch(weights: list[np.ndarray]) -> torch.nn.Module:
    with warnings.catch_warnings(action="ignore"):  # deprecated, but still PyTorch's only int8
        return torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch_layer(weights)))[0]


def onnx_int8(weights: list[np.ndarray]) -> bytes:
    """ONNX Runtime has an int8 LSTM, but no such GRU."""
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        source.write_bytes(onnx_model(weights))
        quantize_dynamic(source, target)
        return target.read_bytes()


def openvino_bfloat16(
    weights: list[np.ndarray], x: np.ndarray, offsets: np.ndarray, threads: int
) -> dict[str, Peer]:
    """On a CPU without bfloat16 it runs in float32, and its name says so."""
    sys.modules["openvino.tools.ovc"] = None  # importing this converter sends usage statistics
    import openvino

    core = openvino.Core()
    kind = "bf16" if "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES") else "f32"
    settings = {"INFERENCE_PRECISION_HINT": kind, "INFERENCE_NUM_THREADS": threads}
    model = core.compile_model(core.read_model(onnx_model(weights)), "CPU", settings)
    request, options = model.create_infer_request(), list(bucketings(x, offsets))

    def run(buckets: list[Bucket], share_outputs: bool = True) -> list[tuple[np.ndarray, ...]]:
        return [
            request.infer(bucket, share_inputs=True, share_outputs=share_outputs).to_tuple()
            for bucket in buckets
        ]

    states = last_states(run(options[0], share_outputs=False), offsets)
    return {f"OpenVINO {kind}": (fastest(partial(run, buckets) for buckets in options), states)}


def speed(threads: int, cell: str = "GRU") -> Table:
    table, gains = Table(f"Integer precisions, {cell}"), defaultdict(list)
    for case, workload in WORKLOADS.items():
        batch = weights, x, offsets = workload.build(cell=cell)
        calls = {p: partial(layer_of(weights, p), x, offsets) for p in ("full", *INTEGERS)}
        states = {name: last_h(calls[name]()) for name in INTEGERS}
        calls["float32 peer"] = fastest(call for call, _ in float_peers(*batch, threads).values())
        reduced = {"PyTorch int8": torch_peer(quantized_torch(weights), x, offsets)}
        if cell == "LSTM":
            reduced["ONNX Runtime int8"] = onnx_peer(onnx_int8(weights), x, offsets, threads)
        else:
            reduced |= openvino_bfloat16(*batch, threads)
        for name, (call, last) in reduced.items():
            calls[name], states[name] = call, last
        seconds, exact = race(calls, rounds=3), exact_states(*batch)
        row = {"case": case} | {name: duration(value) for name, value in seconds.items()}
        peers = seconds["float32 peer"], min(seconds[name] for name in reduced)
        for name in INTEGERS:
            ratios = [peer / seconds[name] for peer in peers]
            row[name] += " ({:.1f}x, {:.1f}x)".format(*ratios)
            gains[name] += [ratios] * (case in RAGGED)
        table.rows.append(row | {"RMS errors": ", ".join(rms(h, exact) for h in states.values())})
    means = [
        "{:.2f}x and {:.2f}x for {}".format(*map(geometric_mean, np.transpose(ratios)), name)
        for name, ratios in gains.items()
    ]
    table.note = f"The geometric means over the ragged workloads are {', and '.join(means)}."
    return table


lstm_speed = partial(speed, cell="LSTM")


def add_rows(table: Table, title: str, states: dict, answers: dict, timed: dict) -> None:
    """Each argument has an entry per precision."""
    seconds = race(timed, rounds=2)
    for name in INTEGERS:
        changed = sum(a != b for a, b in zip(answers[name], answers["full"], strict=True))
        table.rows.append(
            {
                "model": f"{title}, {name}",
                "RMS state error": rms(states[name], states["full"]),
                "answers changed": f"{changed} of {len(answers[name]):,}",
                "whole example's speed-up": f"{seconds['full'] / seconds[name]:.2f}x",
            }
        )


def accuracy(threads: int) -> Table:
    table = Table("Integer precisions on trained models")
    weights, words = g2p.load_weights(), english_words(3000)
    models = {name: g2p.Pronouncer(weights, name) for name in ("full", *INTEGERS)}
    answers = {name: model(words) for name, model in models.items()}
    # Every decoder reads the same phonemes from the same first states.
    start = models["full"].encoder.final_state(*g2p.spell(words))
    ids = sk.concat([[g2p.START, *map(g2p.PHONEMES.index, each)] for each in answers["full"]])
    states = {name: model.decoder(*ids, start).y for name, model in models.items()}
    timed = {name: partial(model, words) for name, model in models.items()}
    add_rows(table, "g2p pronunciations", states, answers, timed)

    folder, lines = chinese_tagger.model_folder(), sentences(512)
    models = {name: chinese_tagger.Tagger(folder, name) for name in ("full", *INTEGERS)}
    text, offsets = "".join(lines), sk.offsets_from_lengths(list(map(len, lines)))
    ids = models["full"].ids[list(map(ord, text))]
    states = {name: model.encoder(ids, offsets).y for name, model in models.items()}
    answers = {name: model.tag_characters(text, offsets) for name, model in models.items()}
    timed = {name: partial(model, lines) for name, model in models.items()}
    add_rows(table, "Chinese tags", states, answers, timed)
    return table
