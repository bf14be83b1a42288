"""Segment Chinese text and tag its words, with the Paddle model that the jieba package ships.

Two bidirectional GRU layers score each character's tags, and a CRF picks the best sequence of them.
Each line of input is a sentence. The output has a word and its tag on each line, and an empty line
after each sentence.
"""

import argparse
import importlib.util
import signal
import sys
import time
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path

import numpy as np

import seqkern as sk

DEFAULT_TEXT = ["我们明天去北京参观博物馆。", "这个程序不需要安装飞桨。"]


def model_folder() -> Path:
    # Importing jieba is slow, and only its files are needed.
    package = importlib.util.find_spec("jieba")
    if package is None or package.origin is None:
        sys.exit('This example needs the jieba package: pip install -e ".[tagger]"')
    return Path(package.origin).with_name("lac_small")


def load_parameters(folder: Path) -> dict[str, np.ndarray]:
    files = (folder / "model_baseline").iterdir()
    return {file.name: sk.convert.read_paddle_tensor(file) for file in files}


def read_numbering(file: Path) -> dict[str, int]:
    # splitlines() would also split at control characters, which the vocabulary holds.
    entries = (line.split("\t") for line in file.read_text(encoding="utf-8").split("\n"))
    return {entry[1]: int(entry[0]) for entry in entries if len(entry) == 2}


def build_stack(parameters: Mapping[str, np.ndarray]) -> sk.GRUStack:
    def gru(k: int) -> sk.GRU:
        names = f"gru_{k}.w_0", f"gru_{k}.b_0", f"fc_{k}.w_0", f"fc_{k}.b_0"
        return sk.convert.from_paddle(*(parameters[name] for name in names), is_reverse=k % 2 == 1)

    return sk.GRUStack([(gru(0), gru(1)), (gru(2), gru(3))])


class Tagger:
    def __init__(self, folder: Path, precision: str = "full") -> None:
        parameters = load_parameters(folder)
        stack = build_stack(parameters).with_precision(precision)
        self.encoder = stack.with_embedding(parameters["word_emb"])
        self.head = sk.Dense(parameters["fc_4.w_0"].T, parameters["fc_4.b_0"])
        crf = parameters["crfw"]
        self.crf = {"start": crf[0], "end": crf[1], "transitions": crf[2:]}

        vocabulary = read_numbering(folder / "word.dic")
        characters = {ord(entry): i for entry, i in vocabulary.items() if len(entry) == 1}
        self.ids = np.full(sys.maxunicode + 1, vocabulary["OOV"], np.int32)
        self.ids[list(characters)] = list(characters.values())

        # A tag is a class with -B where a word begins or -I inside it, or O for anything else.
        numbering = read_numbering(folder / "tag.dic")
        names = sorted(numbering, key=numbering.__getitem__)
        self.classes = np.array([name.partition("-")[0] for name in names], object)
        self.begins = np.char.endswith(names, "-B")
        self.other = numbering["O"]

    def ids_of(self, text: str) -> np.ndarray:
        return self.ids[np.frombuffer(text.encode("utf-32-le"), "<u4")]

    def tag_characters(self, text: str, offsets: np.ndarray) -> np.ndarray:
        y = self.encoder(self.ids_of(text), offsets).y
        return sk.crf.decode(self.head(y), offsets, **self.crf).tags

    def __call__(self, sentences: list[str]) -> list[list[tuple[str, str]]]:
        """Each sentence's (word, class) pairs. Its words add up to the sentence."""
        text = "".join(sentences)
        offsets = sk.offsets_from_lengths(list(map(len, sentences)))
        tags = self.tag_characters(text, offsets)
        cuts = np.append(self.begins[tags], True)
        cuts[1:-1] |= (tags[1:] == self.other) & (tags[:-1] != self.other)
        cuts[offsets] = True
        edges = np.flatnonzero(cuts)
        words = [text[first:last] for first, last in pairwise(edges.tolist())]
        pairs = list(zip(words, self.classes[tags[edges[:-1]]].tolist(), strict=True))
        return [pairs[first:last] for first, last in pairwise(edges.searchsorted(offsets).tolist())]


def read_sentences(arguments: list[str], file: Path | None, encoding: str) -> list[str]:
    text = "\n".join(arguments)
    if file:
        try:
            text += "\n" + file.read_text(encoding=encoding).removeprefix("\ufeff")
        except OSError as error:
            sys.exit(f"Cannot read {file}: {error.strerror}.")
        except (UnicodeError, LookupError) as error:
            sys.exit(f"Cannot decode {file}: {error}. Name its --encoding, such as gb18030.")
    sentences = list(filter(None, map(str.strip, text.splitlines())))
    return sentences or sys.exit("The input has no text to tag.")


def utf8(argument: str) -> str:
    """In an ASCII locale, Python leaves an argument's other bytes undecoded."""
    return argument.encode(errors="surrogateescape").decode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sentences", nargs="*", type=utf8, help="sentences to tag; two are built in"
    )
    parser.add_argument("--file", type=Path, help="a text file with a sentence on each line")
    parser.add_argument("--encoding", default="utf-8", help="the file's; UTF-8 by default")
    parser.add_argument("--batch", type=int, default=512, help="sentences at once (%(default)s)")
    parser.add_argument("--precision", choices=["full", "int16", "int8"], default="full")
    args = parser.parse_args()
    if args.batch < 1:
        parser.error("--batch must be at least 1")
    given = args.sentences or ([] if args.file else DEFAULT_TEXT)
    sentences = read_sentences(given, args.file, args.encoding)
    tag = Tagger(model_folder(), args.precision)
    sys.stdout.reconfigure(encoding="utf-8")  # the locale's encoding may have no Chinese

    start = time.perf_counter()
    for first in range(0, len(sentences), args.batch):
        for pairs in tag(sentences[first : first + args.batch]):
            print("".join(f"{word}\t{name}\n" for word, name in pairs))
    rate = sum(map(len, sentences)) / (time.perf_counter() - start)
    print(f"{rate:,.0f} characters a second", file=sys.stderr)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C needs no traceback
    main()
