"""Where accelerate() and freeze() gain least: seeded random layers and inputs, beside PyTorch."""

import os
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

import seqkern.torch

from ..timing import Call, Table, geometric_mean, race
from .torch_models import accelerated

MOST_MULTIPLY_ADDS = 2e9  # which keeps a case under a second


def draw_case(rng: np.random.Generator) -> tuple[str, nn.Module, torch.Tensor]:
    while True:
        kind = rng.choice([nn.LSTM, nn.LSTM, nn.GRU, nn.Linear, nn.LSTMCell, nn.GRUCell])
        inputs, hidden = (int(2 ** rng.uniform(4, 10)) for _ in range(2))
        steps, batch = (int(2 ** rng.uniform(0, 8)) for _ in range(2))
        layer = kind(inputs, hidden)
        x = torch.randn(steps, batch, inputs)
        x = x[0] if isinstance(layer, nn.RNNCellBase) else x
        if x.numel() / inputs * sum(map(torch.numel, layer.parameters())) < MOST_MULTIPLY_ADDS:
            return f"{kind.__name__}({inputs}, {hidden}) on {tuple(x.shape[:-1])}", layer, x


def call_of(layer: nn.Module, x: torch.Tensor, autocast: bool, training: bool) -> Call:
    def call() -> Any:
        with torch.autocast("cpu", torch.bfloat16, autocast), torch.set_grad_enabled(training):
            y = layer(x)
        return training and torch.autograd.grad(y[0], list(layer.parameters()), y[0])

    return call


def worst_cases(threads: int) -> Table:
    """SWEEP_SEED picks other cases, and SWEEP_DRAWS more of them."""
    rng = np.random.default_rng(int(os.environ.get("SWEEP_SEED", 0)))
    ratios: dict[str, dict[str, float]] = defaultdict(dict)
    for _ in range(int(os.environ.get("SWEEP_DRAWS", 60))):
        case, layer, x = draw_case(rng)
        versions = {f"freeze, {p}": seqkern.torch.freeze(layer, p) for p in ("full", "int8")}
        uses = [("", False, versions)]
        if isinstance(layer, nn.RNNBase):
            versions["accelerate"] = accelerated(layer)
            uses.append((", training", True, {"accelerate": versions["accelerate"]}))
        for use, training, layers in uses:
            for mode, autocast in {"": False, ", autocast": True}.items():
                make = partial(call_of, x=x, autocast=autocast, training=training)
                calls = {name: make(each) for name, each in {"": layer, **layers}.items()}
                seconds = race(calls, rounds=4, budget=0.005, settle=0)
                for name in layers:
                    ratios[name + use + mode][case] = seconds[""] / seconds[name]
    table = Table("Speed-up over the unchanged layer, on random shapes")
    for name, found in sorted(ratios.items()):
        worst = sorted(found, key=found.__getitem__)[:3]
        row = {"use": name, "mean": f"{geometric_mean(found.values()):.2f}x"}
        row["under 0.97x"] = f"{sum(ratio < 0.97 for ratio in found.values())} of {len(found)}"
        table.rows.append(row | {"worst": "; ".join(f"{found[c]:.2f}x {c}" for c in worst)})
    return table
