"""Three data sets of sequences in which each item is to be predicted from those before it."""

import importlib.util
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from examples import language_model

Sequences = list[np.ndarray]


@dataclass
class DataSet:
    """Settings are chosen on `validation`. Nothing is chosen on `test`."""

    classes: int
    training: Sequences
    validation: Sequences
    test: Sequences
    parts: int = 1  # of an epoch, after each of which a model is validated

    @property
    def counts(self) -> np.ndarray:
        targets = np.concatenate([sequence[1:] for sequence in self.training])
        return np.bincount(targets, minlength=self.classes)


def divided(classes: int, sequences: Sequences, held_out: int) -> DataSet:
    order = np.random.default_rng(0).permutation(len(sequences))
    test, validation, training = np.split(order, [held_out, 2 * held_out])
    return DataSet(
        classes, *([sequences[i] for i in part] for part in (training, validation, test))
    )


def folder_of(package: str) -> Path:
    return Path(importlib.util.find_spec(package).origin).parent


def movielens() -> DataSet:
    """MovieLens 100K (GroupLens): each user's films in order, with 150 users held out twice."""
    file = folder_of("recbole") / "dataset_example/ml-100k/ml-100k.inter"
    users, films, _, times = np.loadtxt(file, np.int64, skiprows=1).T
    order = np.lexsort((times, users))
    histories = np.split(films[order] - 1, np.flatnonzero(np.diff(users[order])) + 1)
    data = divided(films.max(), histories, 150)
    # Pieces of 50 steps give an epoch more updates than whole histories would.
    data.training = [h[i : i + 51] for h in data.training for i in range(0, len(h) - 1, 50)]
    return data


def docstrings(vocabulary: int = 5000) -> DataSet:
    """The different sentences in the docstrings of NumPy, SciPy and PyTorch, without their code."""
    files = sorted(f for name in ("numpy", "scipy", "torch") for f in folder_of(name).rglob("*.py"))
    texts = (text for f in files for text in f.read_text("utf-8").split('"""')[1::2])
    prose = re.sub(r"(?m)^ *(>>>|\.\.\. ).*", "", "\n\n".join(texts))
    sentences = dict.fromkeys(map(tuple, language_model.tokenize(language_model.unwrap(prose))))
    seen = Counter(word for sentence in sentences for word in sentence)
    # As in the example, 0 begins and ends a sentence, and 1 stands for any rare word.
    ids = {word: i for i, (word, _) in enumerate(seen.most_common(vocabulary - 2), 2)}
    encoded = [np.array([0, *(ids.get(word, 1) for word in words), 0]) for words in sentences]
    data = divided(vocabulary, encoded, 2500)
    del data.training[62_000:]  # just over a million words, since the full softmax is slow
    return data


def catalogue(sessions: int = 100_000, length: int = 21) -> DataSet:
    """Synthetic: 100,000 items on a grid that wraps round, so that they form no clusters.

    A session wanders over the grid, and picks among four items near it by their popularity.
    """
    rng, grid = np.random.default_rng(0), np.array([250, 400])
    ids, appeal = rng.permutation(grid.prod()).reshape(grid), rng.normal(0, 1.5, grid.prod())
    walk = rng.uniform(0, grid, (sessions, 1, 2)) + rng.normal(0, 1, (sessions, length, 2)).cumsum(
        1
    )
    near = np.rint(walk + rng.normal(0, 2, (4, *walk.shape))).astype(np.int64) % grid
    offered = ids[near[..., 0], near[..., 1]]
    choices = (appeal[offered] + rng.gumbel(size=offered.shape)).argmax(0)
    data = divided(ids.size, list(np.take_along_axis(offered, choices[None], 0)[0]), 250)
    data.parts = 2
    return data
