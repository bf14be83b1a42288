"""The text classifier example, from token ids to answers, beside the same model in ONNX Runtime."""

import io
import warnings
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import seqkern as sk
from examples import text_classifier as example

from ..timing import Table, fastest, race
from .recurrent import Bucket, bucketings, onnx_session

PRECISIONS = {"seqkern": "full", "seqkern int16": "int16", "seqkern int8": "int8"}


class Padded(torch.nn.Module):
    """The example's network as it is usually written, for sorted, time-major batches."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, ids: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        network = self.network
        y, _ = network.encoder(pack_padded_sequence(network.embedding(ids), lengths))
        y = pad_packed_sequence(y)[0].transpose(0, 1)
        scores = network.query(network.keys(y).tanh())[:, :, 0]
        padding = torch.arange(ids.shape[0]) >= lengths[:, None]
        attention = scores.masked_fill(padding, -torch.inf).softmax(1)
        return network.head((attention[:, None] @ y)[:, 0])


def exported(network: Any) -> bytes:
    file, inputs = io.BytesIO(), (torch.ones(3, 2).long(), torch.tensor([3, 2]).int())
    axes = {"ids": [0, 1], "lengths": [0]}
    with warnings.catch_warnings(action="ignore"):
        model = Padded(network).eval()
        torch.onnx.export(model, inputs, file, input_names=[*axes], dynamic_axes=axes, dynamo=False)
    return file.getvalue()


def serving(threads: int) -> Table:
    samples, _ = example.read_samples()
    network, words = example.train(samples, epochs=1)
    stored = example.convert(network, words)
    ours = {name: example.Classifier(stored, each) for name, each in PRECISIONS.items()}
    sessions = [onnx_session(exported(network), count) for count in {1, threads}]

    def run_onnx(session: Any, buckets: list[Bucket]) -> list[np.ndarray]:
        feeds = ({"ids": ids, "lengths": lengths} for ids, lengths in buckets)
        return [session.run(None, feed)[0].argmax(1) for feed in feeds]

    def run(
        model: example.Classifier, ids: np.ndarray, offsets: np.ndarray, team: int = threads
    ) -> np.ndarray:
        sk.set_num_threads(team)
        return model.logits(ids, offsets).argmax(1)

    table = Table("examples/text_classifier.py, from token ids to answers")
    table.note = (
        "ONNX Runtime gets its best thread count and size of sorted batches; batching is free."
    )
    for count in (1, 32, 256, 1024):
        chosen = np.random.default_rng(0).choice(len(samples), count, replace=False)
        ids, offsets = example.token_ids([samples[i][0] for i in chosen], ours["seqkern"].numbers)
        calls = {name: partial(run, model, ids, offsets) for name, model in ours.items()}
        calls["ONNX Runtime"] = fastest(
            partial(run_onnx, session, b) for b in bucketings(ids, offsets) for session in sessions
        )
        if threads > 1:
            calls["seqkern, one thread"] = partial(calls["seqkern"], team=1)
        order, answers = np.argsort(-np.diff(offsets), kind="stable"), calls["seqkern"]()
        np.testing.assert_array_equal(np.concatenate(calls["ONNX Runtime"]()), answers[order])
        seconds = race(calls, rounds=3)
        more = {
            "int8 speed-up": f"{seconds['ONNX Runtime'] / seconds['seqkern int8']:.2f}x",
            "int8 agrees": f"{np.mean(calls['seqkern int8']() == answers):.1%}",
        }
        table.add(f"{count} x {len(ids) / count:.0f} words", seconds, **more)
    return table
