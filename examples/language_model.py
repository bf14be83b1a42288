"""Train a word-level language model with NumPy and seqkern alone.

    word ids --gather--> embeddings --GRU--> states --hierarchical softmax--> the next word

A batch is ragged: its sentences lie end to end, with no padding. Each stage's vjp returns its
result and a backward function, so backpropagation is calling those in reverse order.

A first model, on Huffman's tree, finds out which words are alike. The second is trained on a tree
that keeps those words together, and predicts better.
"""

import argparse
import re
import signal
import sys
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
        targets = np.concatenate([sentence[1:] for sentence in self.training])
        self.counts = 1 + np.bincount(targets, minlength=len(self.words))

    def encode(self, words: tuple[str, ...] | list[str]) -> np.ndarray:
        return np.array([BOUNDARY, *(self.ids.get(word, UNKNOWN) for word in words), BOUNDARY])


def batches(sentences: list[np.ndarray]) -> Iterator[tuple[np.ndarray, ...]]:
    """Each batch's word ids, its offsets, and the words that follow."""
    for first in range(0, len(sentences), BATCH):
        batch = sentences[first : first + BATCH]
        yield *sk.concat([s[:-1] for s in batch]), np.concatenate([s[1:] for s in batch])


class LanguageModel:
    def __init__(self, tree: sk.CodeTree, rng: np.random.Generator) -> None:
        self.tree, self.rng = tree, rng
        self.embedding = np.float32(rng.normal(0, 0.1, (tree.num_classes, WIDTH)))
        shapes = (3 * WIDTH, WIDTH), (3 * WIDTH, WIDTH), 3 * WIDTH, 3 * WIDTH
        self.recurrent = [np.float32(rng.uniform(-1, 1, shape) / WIDTH**0.5) for shape in shapes]
        self.output = np.zeros((tree.num_nodes, WIDTH), "f"), np.zeros(tree.num_nodes, "f")
        arrays = [self.embedding, *self.output, *self.recurrent]
        self.optimizer = sk.optim.Adagrad(arrays, LEARNING_RATE, initial_accumulator_value=0.1)

    def learn(self, ids: np.ndarray, offsets: np.ndarray, targets: np.ndarray) -> None:
        x = sk.gather(self.embedding, ids)
        (states, _), gru_backward = sk.GRU(*self.recurrent).vjp(x, offsets)
        _, softmax_backward = sk.hsoftmax.vjp(states, self.tree.paths(targets), *self.output)

        grad_states, *grad_output = softmax_backward(sparse=True)
        grad_x, _, *grad_recurrent = gru_backward(grad_states)
        grad_embedding = sk.gather_grad(grad_x, ids, self.embedding.shape, sparse=True)
        self.optimizer.step([grad_embedding, *grad_output, *grad_recurrent])

    def train(self, sentences: list[np.ndarray], epochs: int) -> None:
        order = [sentences[i] for _ in range(epochs) for i in self.rng.permutation(len(sentences))]
        for batch in tqdm(batches(order), total=len(order) // BATCH, leave=False, disable=None):
            self.learn(*batch)

    def states(self, sentences: list[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        encoder = sk.GRU(*self.recurrent).with_embedding(self.embedding)
        return ((encoder(ids, offsets).y, targets) for ids, offsets, targets in batches(sentences))

    def perplexity(self, sentences: list[np.ndarray]) -> float:
        pairs = self.states(sentences)
        losses = [sk.hsoftmax.loss(x, self.tree.paths(words), *self.output) for x, words in pairs]
        return float(np.exp(np.concatenate(losses).mean()))

    def likeliest_after(self, ids: np.ndarray, k: int) -> Iterator[tuple[int, float]]:
        state = sk.GRU(*self.recurrent).final_state(self.embedding[ids])
        labels, log_probs = sk.hsoftmax.topk(state[None], self.tree, *self.output, k=k)
        return zip(labels[0], np.exp(log_probs[0]), strict=True)

    def make_sentence(self) -> Iterator[int]:
        gru, word, state = sk.GRU(*self.recurrent), BOUNDARY, np.zeros(WIDTH)
        for _ in range(LONGEST):
            state = gru.step(self.embedding[word], state)
            word = sk.hsoftmax.sample(state[None], self.tree, *self.output, rng=self.rng)[0]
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

    draft = LanguageModel(sk.CodeTree.huffman(corpus.counts), rng)
    draft.train(corpus.training, args.epochs)
    vectors, counts = sk.hsoftmax.class_vectors(draft.states(corpus.training), len(corpus.words))
    model = LanguageModel(sk.CodeTree.cluster(vectors, counts), rng)
    model.train(corpus.training, args.epochs)
    before, after = (each.perplexity(corpus.held_out) for each in (draft, model))
    print(f"Held-out perplexity: {before:.1f} on Huffman's tree, {after:.1f} on the clustered one")

    prompt = corpus.encode([word for sentence in tokenize(args.prompt) for word in sentence])
    best = model.likeliest_after(prompt[:-1], k=min(5, len(corpus.words)))
    as_read = " ".join(corpus.words[i] for i in prompt[1:-1])
    print(f"After {as_read!r}:", ", ".join(f"{corpus.words[i]} {p:.0%}" for i, p in best))
    print("A sample:", " ".join(corpus.words[i] for i in model.make_sentence()))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C needs no traceback
    main()
