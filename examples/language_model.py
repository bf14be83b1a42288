"""Train a word-level language model with NumPy and seqkern alone.

    word ids --gather--> embeddings --GRU--> states --hierarchical softmax--> the next word

A batch is ragged: its sentences lie end to end, with no padding. Each stage's vjp returns its
result and a backward function, so backpropagation is calling those in reverse order.
"""

import argparse
import re
import signal
import sys
import time
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tqdm import tqdm

import seqkern as sk

BOUNDARY, UNKNOWN = 0, 1  # the ids that begin or end a sentence, and stand for a rare word
WIDTH = 128
BATCH = 32  # sentences
LEARNING_RATE = 0.05
LONGEST = 200  # words; longer sentences are cut up, which bounds a batch's memory


def tokenize(text: str) -> list[list[str]]:
    """Sentences of lower-case words and punctuation marks. A line's end also ends a sentence."""
    text = unicodedata.normalize("NFC", text.lower()).replace("\N{SOFT HYPHEN}", "")
    # \w leaves out combining marks, such as Hindi's vowels.
    marks = "".join(c for c in set(text) if unicodedata.category(c).startswith("M"))
    token = re.compile(rf"\w[\w{marks}]*(?:['\u2019][\w{marks}]+)?|[.,;:!?]")
    sentences = []
    for part in re.sub(r"(?<=[.!?])\s", "\n", text).splitlines():
        words = token.findall(part)
        sentences += [words[i : i + LONGEST] for i in range(0, len(words), LONGEST)]
    return sentences


class Corpus:
    """Sentences as arrays of word ids, with a tenth held out."""

    def __init__(self, text: str) -> None:
        # A repeated sentence could land on both sides of the split.
        sentences = list(dict.fromkeys(map(tuple, tokenize(text))))
        if len(sentences) < 10:
            sys.exit(f"The text has {len(sentences)} different sentences; at least 10 are needed.")
        training = [sentence for i, sentence in enumerate(sentences) if i % 10]
        seen = Counter(word for sentence in training for word in sentence)
        self.words = ["<end>", "<rare>", *(word for word, n in seen.most_common() if n > 1)]
        self.ids = {word: i for i, word in enumerate(self.words)}
        self.training = [self.encode(sentence) for sentence in training]
        self.held_out = [self.encode(sentence) for sentence in sentences[::10]]
        self.counts = 1 + np.bincount(targets_of(self.training), minlength=len(self.words))

    def encode(self, words: tuple[str, ...] | list[str]) -> np.ndarray:
        return np.array([BOUNDARY, *(self.ids.get(word, UNKNOWN) for word in words), BOUNDARY])

    def batches(self, rng: np.random.Generator) -> Iterator[list[np.ndarray]]:
        order = rng.permutation(len(self.training))
        for first in range(0, len(order), BATCH):
            yield [self.training[i] for i in order[first : first + BATCH]]


def inputs_of(sentences: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    return sk.concat([sentence[:-1] for sentence in sentences])


def targets_of(sentences: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([sentence[1:] for sentence in sentences])


class Parameter:
    """An array trained by Adagrad, which needs to touch only the rows that have a gradient."""

    def __init__(self, value: np.ndarray) -> None:
        self.value = value.astype(np.float32)
        self.squares = np.full_like(self.value, 0.1)

    def update(self, gradient: np.ndarray | sk.SparseRows) -> None:
        if isinstance(gradient, sk.SparseRows):
            rows, values = gradient
            sk.scatter_add(self.squares, rows, values * values)
            steps = values / np.sqrt(sk.gather(self.squares, rows))
            sk.scatter_add(self.value, rows, steps, scale=-LEARNING_RATE)
        else:
            self.squares += gradient * gradient
            self.value -= LEARNING_RATE * gradient / np.sqrt(self.squares)


class LanguageModel:
    def __init__(self, counts: np.ndarray, rng: np.random.Generator) -> None:
        # Frequent words get short paths, so a word costs about ten dot products, not thousands.
        self.tree = sk.CodeTree.huffman(counts)
        self.embedding = Parameter(rng.normal(0, 0.1, (len(counts), WIDTH)))
        shapes = (3 * WIDTH, WIDTH), (3 * WIDTH, WIDTH), 3 * WIDTH, 3 * WIDTH
        self.recurrent = [Parameter(rng.uniform(-1, 1, shape) / WIDTH**0.5) for shape in shapes]
        self.weight = Parameter(np.zeros((self.tree.num_nodes, WIDTH)))
        self.bias = Parameter(np.zeros(self.tree.num_nodes))

    def gru(self) -> sk.GRU:
        return sk.GRU(*(parameter.value for parameter in self.recurrent))

    def output(self) -> tuple[np.ndarray, np.ndarray]:
        return self.weight.value, self.bias.value

    def learn(self, sentences: list[np.ndarray]) -> None:
        ids, offsets = inputs_of(sentences)
        x = sk.gather(self.embedding.value, ids)
        (states, _), gru_backward = self.gru().vjp(x, offsets)
        paths = self.tree.paths(targets_of(sentences))
        _, softmax_backward = sk.hsoftmax.vjp(states, paths, *self.output())

        grad_states, grad_weight, grad_bias = softmax_backward(sparse=True)
        grad_x, _, *grad_recurrent = gru_backward(grad_states)
        grad_embedding = sk.gather_grad(grad_x, ids, self.embedding.value.shape, sparse=True)

        parameters = self.embedding, self.weight, self.bias, *self.recurrent
        gradients = grad_embedding, grad_weight, grad_bias, *grad_recurrent
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.update(gradient)

    def perplexity(self, sentences: list[np.ndarray]) -> float:
        gru, losses = self.gru(), []
        for first in range(0, len(sentences), 32 * BATCH):
            batch = sentences[first : first + 32 * BATCH]
            ids, offsets = inputs_of(batch)
            states = gru(sk.gather(self.embedding.value, ids), offsets).y
            paths = self.tree.paths(targets_of(batch))
            losses.append(sk.hsoftmax.loss(states, paths, *self.output()))
        return float(np.exp(np.concatenate(losses).mean()))

    def likeliest_after(self, ids: np.ndarray, k: int) -> Iterator[tuple[int, float]]:
        state = self.gru().final_state(sk.gather(self.embedding.value, ids))
        labels, log_probs = sk.hsoftmax.topk(state[None], self.tree, *self.output(), k=k)
        return zip(labels[0], np.exp(log_probs[0]), strict=True)

    def make_sentence(self, rng: np.random.Generator) -> Iterator[int]:
        gru, word, state = self.gru(), BOUNDARY, np.zeros(WIDTH)
        for _ in range(LONGEST):
            state = gru.step(self.embedding.value[word], state)
            word = sk.hsoftmax.sample(state[None], self.tree, *self.output(), rng=rng)[0]
            if word == BOUNDARY:
                return
            yield word


def unwrap(text: str) -> str:
    """Put each paragraph on one line."""
    return "\n".join(" ".join(paragraph.split()) for paragraph in re.split(r"\n\s*\n", text))


def read_text(file: Path | None) -> str:
    if file is None:
        return unwrap("\n\n".join(topics.values()))
    try:
        return file.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"Cannot read {file}: {error.strerror}.")
    except UnicodeDecodeError as error:
        sys.exit(f"{file} is not UTF-8 text (byte {error.start}); save it as UTF-8.")


def utf8(argument: str) -> str:
    """In an ASCII locale, Python leaves an argument's other bytes undecoded."""
    return argument.encode(errors="surrogateescape").decode()


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small word-level language model.")
    parser.add_argument("file", nargs="?", type=Path, help="UTF-8 text; by default, Python's help")
    parser.add_argument("--epochs", type=int, default=4, help="passes over the text (%(default)s)")
    parser.add_argument("--wrapped", action="store_true", help="sentences run on over line ends")
    parser.add_argument("--prompt", type=utf8, default="the value of the", help="words to continue")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")
    sys.stdout.reconfigure(encoding="utf-8")  # the locale's encoding may lack the text's letters
    text = read_text(args.file)
    corpus, rng = Corpus(unwrap(text) if args.wrapped else text), np.random.default_rng(0)
    model = LanguageModel(corpus.counts, rng)

    tokens, start = args.epochs * len(targets_of(corpus.training)), time.perf_counter()
    with tqdm(total=tokens, unit="token", unit_scale=True, leave=False, disable=None) as progress:
        for _ in range(args.epochs):
            for batch in corpus.batches(rng):
                model.learn(batch)
                progress.update(sum(len(sentence) - 1 for sentence in batch))
    print(f"Trained on {tokens / (time.perf_counter() - start):,.0f} tokens a second.")

    frequencies = corpus.counts / corpus.counts.sum()
    unigram = np.exp(-np.log(frequencies[targets_of(corpus.held_out)]).mean())
    print(f"Held-out perplexity: {model.perplexity(corpus.held_out):.1f} (unigram: {unigram:.1f})")

    prompt = corpus.encode([word for sentence in tokenize(args.prompt) for word in sentence])
    best = model.likeliest_after(prompt[:-1], k=min(5, len(corpus.words)))
    as_read = " ".join(corpus.words[i] for i in prompt[1:-1])
    print(f"After {as_read!r}:", ", ".join(f"{corpus.words[i]} {p:.0%}" for i, p in best))
    print("A sample:", " ".join(corpus.words[i] for i in model.make_sentence(rng)))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C needs no traceback
    main()
