"""The Chinese tagger beside the same program in well-batched NumPy."""

from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

import seqkern as sk
from examples import chinese_tagger

from ..timing import Table, race
from ..workloads import lognormal_lengths
from .crf import numpy_viterbi


class NumpyDirection:
    """One of Paddle's GRUs over time-major rows, with in-place gates and no padded step."""

    def __init__(self, gru: sk.GRU, table: np.ndarray | None) -> None:
        weight_ih, weight_hh, bias_ih, bias_hh = gru.weights
        self.size, self.reverse = gru.hidden_size, gru.reverse
        # sigmoid(a) = (1 + tanh(a / 2)) / 2, and the inner halving goes into the weights.
        scale = np.repeat(np.float32([0.5, 0.5, 1]), self.size)
        self.weight, self.bias = (weight_ih.T * scale).copy(), (bias_ih + bias_hh) * scale
        recurrent = np.hsplit(weight_hh.T * scale, [2 * self.size])
        self.gate_weight, self.candidate_weight = (part.copy() for part in recurrent)
        self.table = None if table is None else table @ self.weight + self.bias

    def __call__(self, x: np.ndarray, steps: list[tuple[int, int]], y: np.ndarray) -> None:
        if self.table is None:
            projected = x @ self.weight
            projected += self.bias
        else:
            projected = self.table.take(x, axis=0)
        size, states = self.size, np.zeros((steps[0][1], self.size), np.float32)
        for first, last in reversed(steps) if self.reverse else steps:
            h, given = states[: last - first], projected[first:last]
            gates = h @ self.gate_weight
            gates += given[:, : 2 * size]
            np.tanh(gates, out=gates)
            gates += 1
            gates *= 0.5
            n = (gates[:, :size] * h) @ self.candidate_weight
            n += given[:, 2 * size :]
            np.tanh(n, out=n)
            n -= h
            n *= gates[:, size:]
            h += n
            y[first:last] = h


class NumpyTagger(chinese_tagger.Tagger):
    """Its GRUs reorder the batch once, and project the table beforehand."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        parameters = chinese_tagger.load_parameters(folder)
        stack, table = chinese_tagger.build_stack(parameters), parameters["word_emb"]
        self.size, self.weight = stack.hidden_size, self.head.weights[0].T.copy()
        self.layers = [
            [NumpyDirection(gru, None if depth else table) for gru in pair]
            for depth, pair in enumerate(stack.layers)
        ]

    def tag_characters(self, text: str, offsets: np.ndarray) -> np.ndarray:
        x, bounds, _ = sk.to_time_major(self.ids_of(text), offsets)
        steps = list(pairwise(bounds.tolist()))
        for pair in self.layers:
            y = np.empty((len(x), 2 * self.size), np.float32)
            for direction, half in zip(pair, np.hsplit(y, 2), strict=True):
                direction(x, steps, half)
            x = y
        emissions = x @ self.weight
        emissions += self.head.weights[1]
        return numpy_viterbi(sk.from_time_major(emissions, offsets), offsets, **self.crf)


def sentences(count: int) -> list[str]:
    """Words drawn by their frequency in jieba's dictionary, 15 to a median sentence."""
    lines = chinese_tagger.model_folder().with_name("dict.txt").read_text("utf-8").splitlines()
    words, counts, _ = zip(*map(str.split, lines), strict=True)
    weights = np.array(counts, float)
    offsets = sk.offsets_from_lengths(lognormal_lengths(count, 15, 0.6, 80))
    drawn = np.random.default_rng(0).choice(len(words), offsets[-1], p=weights / weights.sum())
    return ["".join(words[i] for i in part) + "。" for part in sk.split(drawn, offsets)]


def tagger(threads: int) -> Table:
    folder = chinese_tagger.model_folder()
    ours, theirs, text = chinese_tagger.Tagger(folder), NumpyTagger(folder), sentences(512)

    def run(model: chinese_tagger.Tagger, count: int, size: int) -> list[list[tuple[str, str]]]:
        return [pairs for i in range(0, count, size) for pairs in model(text[i : i + size])]

    table = Table("examples/chinese_tagger.py, from text to tagged words")
    for count, size in ((32, 1), (256, 32), (512, 512)):
        models = {"seqkern": ours, "NumPy": theirs}
        calls = {name: partial(run, model, count, size) for name, model in models.items()}
        same = sum(a == b for a, b in zip(*(call() for call in calls.values()), strict=True))
        table.add(f"{count} sentences, batch {size}", race(calls), **{"same tags": str(same)})
    return table
