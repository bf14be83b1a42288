"""pytorch-forecasting's RecurrentNetwork, whose layers are subclasses of nn.LSTM and nn.GRU."""

import copy
from functools import partial

import numpy as np
import pandas as pd
import torch
from pytorch_forecasting import RecurrentNetwork, TimeSeriesDataSet

import seqkern.torch

from ..timing import Table, race

Batch = dict[str, torch.Tensor]

SERIES, HISTORY, HORIZON = 128, 60, 20
WIDTHS = 10, 64  # the package's default, and a wider one


def dataset() -> TimeSeriesDataSet:
    """Random walks, with one window in each."""
    steps = HISTORY + HORIZON
    walks = np.random.default_rng(0).standard_normal((SERIES, steps)).cumsum(axis=1)
    series, time = np.divmod(np.arange(walks.size), steps)
    return TimeSeriesDataSet(
        pd.DataFrame({"series": series, "time": time, "value": walks.ravel()}),
        time_idx="time",
        target="value",
        group_ids=["series"],
        max_encoder_length=HISTORY,
        max_prediction_length=HORIZON,
        time_varying_unknown_reals=["value"],
    )


@torch.inference_mode()
def forecast(model: RecurrentNetwork, x: Batch) -> torch.Tensor:
    return model(x)["prediction"]


def training_step(model: RecurrentNetwork, x: Batch) -> dict[str, torch.Tensor | None]:
    """The gradients. No optimiser runs, so the models keep the same weights."""
    model.zero_grad()
    torch.manual_seed(0)  # for the same dropout masks
    model.loss(model(x)["prediction"], x["decoder_target"]).backward()
    return {name: weight.grad for name, weight in model.named_parameters()}


def add_inference(table: Table, case: str, model: RecurrentNetwork, x: Batch) -> None:
    versions = {
        "PyTorch": model.eval(),
        "seqkern": seqkern.torch.accelerate(copy.deepcopy(model)),
        "seqkern frozen": seqkern.torch.freeze(model),
        "seqkern int16": seqkern.torch.freeze(model, "int16"),
    }
    calls = {name: partial(forecast, each, x) for name, each in versions.items()}
    exact = calls["PyTorch"]()
    for name, tolerance in {"seqkern": 1e-4, "seqkern frozen": 1e-4, "seqkern int16": 1e-2}.items():
        assert "rnn" in seqkern.torch.report(versions[name]).replaced
        torch.testing.assert_close(calls[name](), exact, atol=tolerance, rtol=0)
    seconds = race(calls, rounds=3, settle=0.02)
    names = ("frozen", "int16")
    more = {name: f"{seconds['PyTorch'] / seconds[f'seqkern {name}']:.2f}x" for name in names}
    more["int16 error"] = f"{(calls['seqkern int16']() - exact).abs().max():.0e}"
    table.add(f"{case}, forecast", seconds, **more)


def add_training(table: Table, case: str, model: RecurrentNetwork, x: Batch) -> None:
    versions = {"PyTorch": model.train(), "seqkern": seqkern.torch.accelerate(copy.deepcopy(model))}
    calls = {name: partial(training_step, each, x) for name, each in versions.items()}
    torch.testing.assert_close(calls["seqkern"](), calls["PyTorch"](), atol=1e-5, rtol=1e-3)
    table.add(f"{case}, training step", race(calls, rounds=3, settle=0.02))


def recurrent_network(threads: int) -> Table:
    table = Table("pytorch-forecasting's RecurrentNetwork")
    table.note = (
        f"`seqkern` is after `accelerate`. Two layers forecast {HORIZON} steps from {HISTORY}, "
        f"for {SERIES} series. A training step is forward, loss and backward."
    )
    data = dataset()
    x, _ = next(iter(data.to_dataloader(train=False, batch_size=SERIES)))
    torch.manual_seed(0)
    for cell in ("LSTM", "GRU"):
        for width in WIDTHS:
            model = RecurrentNetwork.from_dataset(data, cell_type=cell, hidden_size=width)
            add_inference(table, f"{cell} {width}", model, x)
            add_training(table, f"{cell} {width}", model, x)
    return table
