"""The integer precisions: speed beside the peers, and error on trained models."""

import warnings
from functools import partial

import numpy as np
import torch

import seqkern as sk
from examples import chinese_tagger, g2p

from ..timing import Table, duration, fastest, geometric_mean, race
from ..workloads import RAGGED, WORKLOADS
from .examples import english_words
from .gru import bucketings, exact_states, float_peers, packed, torch_gru
from .tagger import sentences

INTEGERS = ("int16", "int8")


def rms(got: np.ndarray, exact: np.ndarray) -> str:
    return f"{np.sqrt(np.mean((got - exact) ** 2)):.1e}"


def quantized_torch(weights: list[np.ndarray]) -> torch.nn.Module:
    with warnings.catch_warnings(action="ignore"):  # deprecated, but still PyTorch's only int8 GRU
        return torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch_gru(weights)))[0]


@torch.inference_mode()
def run_each(module: torch.nn.Module, batches: list[object]) -> list[object]:
    return [module(batch) for batch in batches]


def speed(threads: int) -> Table:
    table, gains = Table("Integer precisions"), {name: {} for name in INTEGERS}
    for case, workload in WORKLOADS.items():
        weights, x, offsets = workload.build()
        calls = {p: partial(sk.GRU(*weights, precision=p), x, offsets) for p in ("full", *INTEGERS)}
        peers, quantized = float_peers(weights, x, offsets, threads)[0], quantized_torch(weights)
        padded = ([torch.tensor(rows) for rows, _ in each] for each in bucketings(x, offsets))
        calls["float32 peer"] = fastest(peers.values())
        calls["PyTorch int8"] = fastest(
            partial(run_each, quantized, batches) for batches in [[packed(x, offsets)], *padded]
        )
        seconds, exact = race(calls, rounds=3), exact_states(weights, x, offsets)
        row = {"case": case} | {name: duration(value) for name, value in seconds.items()}
        for name in INTEGERS:
            gains[name][case] = seconds["float32 peer"] / seconds[name]
            row[name] += f" ({gains[name][case]:.1f}x)"
        theirs = run_each(quantized, [packed(x, offsets)])[0][1][0].numpy()
        states = [*(calls[name]().h for name in INTEGERS), theirs]
        table.rows.append(row | {"RMS errors": ", ".join(rms(h, exact) for h in states)})
    means = [f"{geometric_mean(gains[p][case] for case in RAGGED):.2f}x for {p}" for p in INTEGERS]
    table.note = f"Over the float32 peer, the ragged workloads' mean is {' and '.join(means)}."
    return table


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
