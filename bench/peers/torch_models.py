"""Whole PyTorch models, unchanged and after accelerate() and freeze()."""

import copy
import ctypes
import itertools
import mmap
import time
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.checkpoint import checkpoint

import seqkern as sk
import seqkern.torch
from examples import speaker_embedding as speaker

from ..peak import Peak
from ..timing import Table, race
from ..workloads import RAGGED, lognormal_lengths
from .recurrent import packed


class Tagger(nn.Module):
    def __init__(self, cell: str, inputs: int, hidden: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(5000, inputs)
        self.rnn = getattr(nn, cell)(inputs, hidden, 2, bidirectional=True)
        self.head = nn.Linear(2 * hidden, 17)

    def forward(self, ids: PackedSequence) -> torch.Tensor:
        return self.head(self.rnn(ids._replace(data=self.embedding(ids.data)))[0].data)


class VoiceEncoder(nn.Module):
    """With resemblyzer's trained weights."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.linear = nn.LSTM(speaker.BANDS, 256, 3), nn.Linear(256, 256)
        weights = speaker.load_weights()
        self.load_state_dict({name: torch.tensor(weights[name]) for name in self.state_dict()})

    def forward(self, frames: Any) -> torch.Tensor:
        return nn.functional.normalize(self.linear(self.lstm(frames)[1][0][-1]).relu(), dim=-1)


def whole_model_cases() -> Iterator[tuple[str, nn.Module, Any]]:
    rng = np.random.default_rng(0)
    for cell in ("GRU", "LSTM"):
        for name in ("queries", "sentences", "events", "tiny"):
            size = RAGGED[name]
            lengths = lognormal_lengths(size.batch, size.median, size.sigma, size.cap)
            ids = packed(rng.integers(5000, size=lengths.sum()), sk.offsets_from_lengths(lengths))
            yield f"{cell} tagger, {name}", Tagger(cell, size.inputs, size.hidden), ids
    samples = speaker.HOP * lognormal_lengths(16, 100, 0.4, 300)
    sounds = [speaker.LEVEL * rng.standard_normal(count, np.float32) for count in samples]
    clips = list(map(speaker.mel_frames, sounds))
    yield "voice encoder, 16 packed clips", VoiceEncoder(), packed(*sk.concat(clips))
    yield "voice encoder, one clip", VoiceEncoder(), torch.tensor(clips[0])


def accelerated(model: nn.Module) -> nn.Module:
    with warnings.catch_warnings(action="ignore"):  # that it leaves cells alone
        return seqkern.torch.accelerate(copy.deepcopy(model))


def versions_of(model: nn.Module) -> dict[str, nn.Module]:
    return {
        "PyTorch": model.eval(),
        "seqkern": accelerated(model),
        "seqkern frozen": seqkern.torch.freeze(model),
        "seqkern int16": seqkern.torch.freeze(model, "int16"),
        "seqkern int8": seqkern.torch.freeze(model, "int8"),
    }


def frozen_ratios(seconds: dict[str, float]) -> dict[str, str]:
    names = ("frozen", "int16", "int8")
    return {name: f"{seconds['PyTorch'] / seconds[f'seqkern {name}']:.2f}x" for name in names}


@torch.inference_mode()
def recurrent_share(model: nn.Module, layers: nn.Module, x: Any) -> str:
    """Of the unchanged model's time."""
    times: list[float] = []

    def clock(*_: object) -> None:
        times.append(time.perf_counter())

    with layers.register_forward_pre_hook(clock), layers.register_forward_hook(clock):
        for _ in range(3):
            clock(), model(x), clock()
    before, inside, after = np.diff(np.reshape(times, (3, 4))).min(axis=0)
    return f"{inside / (before + inside + after):.0%}"


def whole_models(threads: int) -> Table:
    peak, table = Peak(threads), Table("PyTorch models, in inference")
    table.note = "`seqkern` is after `accelerate`. Taggers have two bidirectional layers."
    torch.manual_seed(0)
    for case, model, x in whole_model_cases():
        calls = {name: partial(each, x) for name, each in versions_of(model).items()}
        with torch.inference_mode():
            exact = calls["PyTorch"]()
            torch.testing.assert_close(calls["seqkern"](), exact, atol=1e-4, rtol=0)
            errors = [(calls[f"seqkern {p}"]() - exact).abs().max() for p in ("int16", "int8")]
            seconds = race(calls, rounds=3, settle=0.02)
        layers = next(each for each in model.modules() if isinstance(each, nn.RNNBase))
        flop = 2 * len(x.data) * sum(w.numel() for w in layers.parameters() if w.dim() == 2)
        more = {"of peak": peak.share(flop, seconds["seqkern"])}
        more["largest errors"] = ", ".join(f"{error:.0e}" for error in errors)
        more["recurrent share"] = recurrent_share(model, layers, x)
        table.add(case, seconds, **frozen_ratios(seconds), **more)
    return table


def steps(threads: int) -> Table:
    table = Table("One step of a PyTorch layer, 128 to 128")
    table.note = "`seqkern` is after `accelerate`, which leaves cells alone."
    for kind in (nn.GRU, nn.LSTM, nn.GRUCell, nn.LSTMCell):
        x = torch.randn(1, 128) if "Cell" in kind.__name__ else torch.randn(1, 1, 128)
        state = (x.tanh(), x.clone()) if "LSTM" in kind.__name__ else x.tanh()
        calls = {name: partial(m, x, state) for name, m in versions_of(kind(128, 128)).items()}
        with torch.inference_mode():
            seconds = race(calls, rounds=8, budget=0.04, settle=0)
        table.add(kind.__name__, seconds, **frozen_ratios(seconds))
    return table


def resident() -> float:
    """This process's resident megabytes. It needs Linux and glibc."""
    ctypes.CDLL(None).malloc_trim(0)
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * mmap.PAGESIZE / 1e6


def frozen_memory(threads: int) -> Table:
    table = Table("Memory of a frozen layer after a call, as a multiple of its float32 weights")
    layers = {
        "LSTM, 100 to 2,048": partial(nn.LSTM, 100, 2048),
        "GRU, 3 layers of 500": partial(nn.GRU, 500, 500, 3),
        "LSTM, 20 layers of 200": partial(nn.LSTM, 200, 200, 20),
        "Linear, 1,000 to 5,000": partial(nn.Linear, 1000, 5000),
    }
    seqkern.torch.freeze(nn.LSTM(64, 64), "int8")(torch.randn(2, 64))  # the first use imports
    for name, make in layers.items():
        row = {"layer": name}
        for precision in ("full", "int16", "int8"):
            before = resident()
            layer = seqkern.torch.freeze(make(), precision)
            layer(torch.randn(5, make.args[0]))
            size = sum(weight.nbytes for weight in layer.parameters()) / 1e6
            row[precision] = f"{(resident() - before) / size:.2f}"
            del layer
        table.rows.append(row)
    return table


def kept_megabytes(layers: list[nn.Module], x: torch.Tensor, checkpointed: bool) -> float:
    """The growth of resident memory over a forward pass."""
    before = resident()
    for layer in layers:
        x = checkpoint(layer, x, use_reentrant=False)[0] if checkpointed else layer(x)[0]
    return resident() - before


def checkpointing(threads: int) -> Table:
    table = Table("Memory kept for backward by 4 layers, 128 wide, on 200 steps x 128 sequences")
    x = torch.randn(200, 128, 128, requires_grad=True)
    for cell, library in itertools.product(("GRU", "LSTM"), (seqkern.torch, nn)):
        layers = [getattr(library, cell)(128, 128) for _ in range(4)]
        kept_megabytes(layers, x[:2], True)  # the first use imports modules
        row = {"layer": f"{library.__name__}.{cell}"}
        for name, checkpointed in {"plain": False, "checkpointed": True}.items():
            row[name] = f"{kept_megabytes(layers, x, checkpointed):.0f} MB"
        table.rows.append(row)
    return table
