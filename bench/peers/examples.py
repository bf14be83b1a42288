"""The example programs beside well-batched versions without seqkern."""

import copy
import re
from functools import partial
from pydoc_data.topics import topics

import numpy as np

from examples import g2p as g2p_example

from ..timing import Table, race


class NumpyGRU:
    """What EmbeddedGRU does, with projected tables, in-place gates and no padded step."""

    def __init__(self, weights: dict[str, np.ndarray], part: str) -> None:
        self.table = weights[f"{part}_emb"] @ weights[f"{part}_w_ih"].T + weights[f"{part}_b_ih"]
        self.weight, self.bias = weights[f"{part}_w_hh"].T.copy(), weights[f"{part}_b_hh"]
        self.hidden = len(self.weight)

    def step(self, ids: np.ndarray, h: np.ndarray, out: np.ndarray) -> None:
        size, x, u = self.hidden, self.table[ids], h @ self.weight
        u += self.bias
        gates = x[:, : 2 * size] + u[:, : 2 * size]
        gates *= 0.5
        np.tanh(gates, out=gates)
        gates += 1
        gates *= 0.5
        n = gates[:, :size] * u[:, 2 * size :]
        n += x[:, 2 * size :]
        np.tanh(n, out=n)
        np.subtract(h, n, out=out)
        out *= gates[:, size:]
        out += n

    def final_state(self, ids: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        lengths = np.diff(offsets)
        order = np.argsort(-lengths)
        starts, h = offsets[order], np.zeros((len(order), self.hidden), np.float32)
        for step, live in enumerate(len(order) - np.bincount(lengths).cumsum()[:-1]):
            self.step(ids[starts[:live] + step], h[:live], h[:live])
        return h[np.argsort(order)]


def english_words(count: int) -> list[str]:
    return list(dict.fromkeys(re.findall("[a-z]{3,}", " ".join(topics.values()).lower())))[:count]


def g2p(threads: int) -> Table:
    weights = g2p_example.load_weights()
    ours = g2p_example.Pronouncer(weights)
    theirs = copy.copy(ours)
    theirs.encoder, theirs.decoder = NumpyGRU(weights, "enc"), NumpyGRU(weights, "dec")
    head_weight = weights["fc_w"].T.copy()
    theirs.head = lambda h: h @ head_weight + weights["fc_b"]

    def run(model: g2p_example.Pronouncer, batches: list[list[str]]) -> list[list[str]]:
        return [phonemes for batch in batches for phonemes in model(batch)]

    table = Table("examples/g2p.py")
    for count, size in ((64, 1), (1024, 1024)):
        words = english_words(count)
        batches = [words[i : i + size] for i in range(0, count, size)]
        calls = {"seqkern": partial(run, ours, batches), "NumPy": partial(run, theirs, batches)}
        same = sum(a == b for a, b in zip(*(call() for call in calls.values()), strict=True))
        table.add(f"{count} words, batch {size}", race(calls), **{"same phonemes": str(same)})
    return table
