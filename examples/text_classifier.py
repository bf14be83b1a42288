"""Tell which package of Python's standard library a sentence could have come from.

    words --embedding--> bidirectional GRU --attention pooling--> one vector --dense--> topic

`train` learns from the library's own docstrings, in PyTorch, and saves one file. `serve` reads a
text from each line of its standard input and prints its topic. It never imports PyTorch.
"""

import argparse
import ast
import itertools
import re
import signal
import sys
import sysconfig
import time
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import seqkern as sk

TOPICS = ("asyncio", "email", "http", "importlib", "logging", "multiprocessing", "unittest", "xml")
WIDTH = 128
UNKNOWN = 0  # the id of every rare word
FEWEST_WORDS = 5  # shorter sentences, such as "Return True.", belong to no topic
SERVED_AT_ONCE = 1024  # lines

Sample = tuple[str, int]  # a text and its topic


def words_of(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text).casefold())


def token_ids(texts: Iterable[str], numbers: Mapping[str, int]) -> tuple[np.ndarray, np.ndarray]:
    ids = [[numbers.get(word, UNKNOWN) for word in words_of(text)] for text in texts]
    return sk.concat([np.array(each, np.int64) for each in ids])


def sentences_of(package: str) -> Iterable[str]:
    for file in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                yield from re.split(r"(?<=\.)\s|\n\n", ast.get_docstring(node) or "")


def read_samples() -> tuple[list[Sample], list[Sample]]:
    """Those to train on, and a tenth to test on. No sentence occurs twice."""
    topics = {
        " ".join(words): topic
        for topic, package in enumerate(TOPICS)
        for words in map(words_of, sentences_of(package))
        if len(words) >= FEWEST_WORDS
    }
    if not topics:
        sys.exit("This Python has no sources of its standard library to train on.")
    samples = list(topics.items())
    return [each for i, each in enumerate(samples) if i % 10], samples[::10]


def build_network(tokens: int) -> Any:
    import torch
    from torch import nn

    import seqkern.torch

    class Network(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embedding, self.dropout = nn.Embedding(tokens, WIDTH), nn.Dropout(0.4)
            nn.init.normal_(self.embedding.weight, std=0.1)
            self.encoder = seqkern.torch.GRU(WIDTH, WIDTH, bidirectional=True)
            self.keys, self.query = nn.Linear(2 * WIDTH, WIDTH), nn.Linear(WIDTH, 1, bias=False)
            self.head = nn.Linear(2 * WIDTH, len(TOPICS))

        def forward(self, ids: np.ndarray, offsets: np.ndarray) -> torch.Tensor:
            y, _ = self.encoder(self.dropout(self.embedding(torch.tensor(ids))), offsets=offsets)
            attention = seqkern.torch.sequence_softmax(self.query(self.keys(y).tanh()), offsets)
            pooled = seqkern.torch.sequence_pool(y, offsets, weights=attention)
            return self.head(self.dropout(pooled))

    return Network()


def train(samples: list[Sample], epochs: int) -> tuple[Any, list[str]]:
    """A PyTorch network, and the word for each token id."""
    import torch

    torch.manual_seed(0)
    counts = Counter(word for text, _ in samples for word in words_of(text))
    words = ["", *(word for word, count in counts.items() if count > 1)]
    numbers = {word: i for i, word in enumerate(words)}
    network = build_network(len(words))
    optimizer = torch.optim.Adam(network.parameters(), 3e-3, fused=True)
    for _ in range(epochs):
        for batch in torch.randperm(len(samples)).split(64):
            texts, topics = zip(*(samples[i] for i in batch), strict=True)
            logits = network(*token_ids(texts, numbers))
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, torch.tensor(topics)).backward()
            optimizer.step()
    return network.eval(), words


def convert(network: Any, words: list[str]) -> dict[str, Any]:
    """What `seqkern.save` stores."""
    arrays = {name: tensor.numpy() for name, tensor in network.state_dict().items()}
    encoder = sk.convert.from_torch(arrays, "encoder").with_embedding(arrays["embedding.weight"])
    layers = {
        "encoder": encoder,
        "keys": sk.Dense(arrays["keys.weight"], arrays["keys.bias"], activation="tanh"),
        "query": sk.Dense(arrays["query.weight"]),
        "head": sk.Dense(arrays["head.weight"], arrays["head.bias"]),
    }
    return {"layers": layers, "words": words, "topics": list(TOPICS)}


class Classifier:
    def __init__(self, stored: Mapping[str, Any], precision: str = "full") -> None:
        self.encoder, self.keys, self.query, self.head = (
            stored["layers"][name].with_precision(precision)
            for name in ("encoder", "keys", "query", "head")
        )
        self.numbers = {word: i for i, word in enumerate(stored["words"])}
        self.topics = stored["topics"]

    def logits(self, ids: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        y, _ = self.encoder(ids, offsets)
        attention = sk.sequence_softmax(self.query(self.keys(y)), offsets)
        return self.head(sk.sequence_pool(y, offsets, weights=attention))

    def __call__(self, texts: Iterable[str]) -> list[str]:
        """Each text's topic, or "" for one that has no words."""
        ids, offsets = token_ids(texts, self.numbers)
        best = zip(self.logits(ids, offsets).argmax(1), np.diff(offsets), strict=True)
        return [self.topics[topic] if length else "" for topic, length in best]


def train_and_save(path: Path, epochs: int) -> None:
    if not path.parent.is_dir():
        sys.exit(f"Cannot write {path}: its folder does not exist")
    samples, held_out = read_samples()
    start = time.perf_counter()
    stored = convert(*train(samples, epochs))
    print(f"Trained on {len(samples):,} sentences in {time.perf_counter() - start:.1f} s")
    try:
        sk.save(path, stored)
    except OSError as error:
        sys.exit(f"Cannot write {path}: {error}")
    texts, topics = zip(*held_out, strict=True)
    right = np.mean(np.array(Classifier(stored)(texts)) == np.take(TOPICS, topics))
    commonest = np.bincount(topics).max() / len(topics)
    print(f"{right:.0%} of {len(texts)} others are right; the commonest topic has {commonest:.0%}")


def serve(path: Path, precision: str) -> None:
    try:
        classify = Classifier(sk.load(path), precision)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot read {path}: {error}")
    except (LookupError, TypeError):
        sys.exit(f"{path} is not a model that this example's `train` wrote")
    sys.stdin.reconfigure(encoding="utf-8", errors="strict", newline=None)
    count = 1 if sys.stdin.isatty() else SERVED_AT_ONCE
    try:
        while lines := list(itertools.islice(sys.stdin, count)):
            if any("\0" in line for line in lines):
                sys.exit("The input has NUL bytes, as UTF-16 does; it must be UTF-8 text")
            print(*classify(lines), sep="\n", flush=True)
    except UnicodeDecodeError as error:
        sys.exit(f"The input must be UTF-8 text: {error}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    training, serving = commands.add_parser("train"), commands.add_parser("serve")
    for command in (training, serving):
        command.add_argument("model", type=Path, help="a file such as topics.npz")
    training.add_argument("--epochs", type=int, default=4)
    serving.add_argument("--precision", choices=["full", "int16", "int8"], default="full")
    args = parser.parse_args()
    if args.command == "train":
        train_and_save(args.model, args.epochs)
    else:
        serve(args.model, args.precision)


if __name__ == "__main__":
    for name in {"SIGINT", "SIGPIPE"} & set(dir(signal)):  # neither needs a traceback
        signal.signal(getattr(signal, name), signal.SIG_DFL)
    main()
