"""How well each tree predicts, beside a full and a sampled softmax in PyTorch.

Every model has the same encoder and the same number of epochs. Its best epoch is chosen on the
validation split, and scored on the test split. The learning rates come from short trials on the
validation split. Times are CPU seconds. The three tables take about a quarter of an hour.
"""

import copy
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import seqkern as sk

from ..timing import Table
from . import next_item_data
from .next_item_data import DataSet
from .next_item_models import FullOutput, Model, Output, SampledOutput, TreeOutput

SEEDS = range(3)
Score = Callable[[Model], float]  # on the validation split; higher is better


class Run(NamedTuple):
    """A model at its best epoch, and the time that it took to get there."""

    model: Model
    score: float
    seconds: float


def train(
    data: DataSet,
    output: Output,
    rate: float,
    seed: int,
    epochs: float,
    score: Score,
    enough: float = np.inf,
) -> Run:
    model, best = Model(data.classes, output, rate, np.random.default_rng(seed)), None
    for part in range(round(epochs * data.parts)):
        model.train_on(data.training[part % data.parts :: data.parts])
        found = score(model)
        if best is None or found > best.score:
            best = Run(copy.deepcopy(model), found, model.training_seconds)
        if found >= enough:
            break
    return best


def clustered(data: DataSet, draft: Run) -> tuple[TreeOutput, float]:
    """An output on the tree that the draft suggests, and all the time spent so far."""
    start = time.process_time()
    vectors = sk.hsoftmax.class_vectors(draft.model.states(data.training, 256), data.classes)
    tree = sk.CodeTree.cluster(*vectors)
    return TreeOutput(tree), draft.seconds + time.process_time() - start


def huffman(data: DataSet) -> TreeOutput:
    return TreeOutput(sk.CodeTree.huffman(data.counts + 1))


def tree_runs(data: DataSet, rate: float, seed: int, epochs: int, score: Score) -> dict[str, Run]:
    """Each model is trained anew, and only its tree comes from the one before."""
    run = train(data, huffman(data), rate, seed, epochs, score)
    runs = {"Huffman's tree": run}
    for name in ("clustered", "clustered twice"):
        output, spent = clustered(data, run)
        run = train(data, output, rate, seed, epochs, score)
        run = runs[name] = run._replace(seconds=spent + run.seconds)
    return runs


def summary(title: str, data: DataSet, runs_for: Callable[[int], dict[str, Run]]) -> Table:
    table, results = Table(f"{title}; mean of {len(SEEDS)} seeds"), defaultdict(list)
    for seed in SEEDS:
        for name, (model, _, seconds) in runs_for(seed).items():
            share = model.optimizer_seconds / model.training_seconds
            results[name].append(
                (model.perplexity(data.test), model.recall(data.test), seconds, share)
            )
    for name, rows in results.items():
        (perplexity, recall, seconds, share), spread = np.mean(rows, 0), np.ptp(rows, 0) / 2
        table.rows.append(
            {
                "output": name,
                "perplexity": f"{perplexity:.1f} ± {spread[0]:.1f}",
                "recall@20": f"{recall:.3f} ± {spread[1]:.3f}",
                "training, all rounds": f"{seconds:.1f} s",
                "optimiser's share": f"{share:.0%}",
            }
        )
    return table


def movielens(threads: int) -> Table:
    data, epochs = next_item_data.movielens(), 6

    def score(model: Model) -> float:
        return model.recall(data.validation)

    def runs_for(seed: int) -> dict[str, Run]:
        sampled = SampledOutput(data.counts, 1024, np.random.default_rng(seed))
        return tree_runs(data, 0.1, seed, epochs, score) | {
            "full softmax": train(data, FullOutput(data.counts), 0.05, seed, epochs, score),
            "sampled softmax": train(data, sampled, 0.1, seed, epochs, score),
        }

    return summary("MovieLens 100K, 1,682 films", data, runs_for)


def text(threads: int) -> Table:
    data, epochs = next_item_data.docstrings(), 3

    def score(model: Model) -> float:
        return -model.perplexity(data.validation)

    def runs_for(seed: int) -> dict[str, Run]:
        full = train(data, FullOutput(data.counts), 0.3, seed, epochs, score)
        return tree_runs(data, 0.3, seed, epochs, score) | {"full softmax": full}

    return summary("A million words of docstrings, 5,000 classes", data, runs_for)


def catalogue(threads: int) -> Table:
    """The draft gets half an epoch. The clustered tree stops once it has the peer's best recall."""
    data, epochs = next_item_data.catalogue(), 3

    def score(model: Model) -> float:
        return model.recall(data.validation)

    def runs_for(seed: int) -> dict[str, Run]:
        sampled = SampledOutput(data.counts, 256, np.random.default_rng(seed))
        peer = train(data, sampled, 0.3, seed, epochs, score)
        draft = train(data, huffman(data), 0.3, seed, 0.5, score)
        output, spent = clustered(data, draft)
        run = train(data, output, 0.3, seed, epochs, score, enough=peer.score)
        return {
            "Huffman's tree, half an epoch": draft,
            "clustered": run._replace(seconds=spent + run.seconds),
            "sampled softmax": peer,
        }

    return summary("A synthetic catalogue, 100,000 items", data, runs_for)
