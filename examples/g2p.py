"""Pronounce English words, in ARPAbet, with the trained GRUs that the g2p-en package ships.

An encoder reads each word's letters as one ragged batch. A decoder then starts from the encoder's
last states and emits one phoneme a step.
"""

import argparse
import importlib.util
import re
import signal
import string
import sys
import time
import unicodedata
from collections.abc import Mapping
from pathlib import Path

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C needs no traceback, even in an import

import numpy as np

import seqkern as sk

DEFAULT_WORDS = ["ragged", "kernel", "sequence", "hierarchical", "activationist", "flibbertigibbet"]

# The model's letters are padding, unknown, the end mark, then a to z.
END_OF_WORD = "\x02"
LETTER_IDS = str.maketrans(string.ascii_lowercase, "".join(map(chr, range(3, 29))))
# Latin letters that Unicode does not split into a plain letter and an accent.
RESPELLED = str.maketrans(
    {"æ": "ae", "œ": "oe", "ð": "th", "þ": "th", "ŋ": "ng"}
    | {"ø": "o", "ł": "l", "đ": "d", "ħ": "h", "ŧ": "t", "\N{LATIN SMALL LETTER DOTLESS I}": "i"}
)
# Accents and apostrophes, which the model has no letters for.
UNSPOKEN = re.compile("[\u0300-\u036f'\u2019\u02bb\u02bc]")

# Its phonemes are four marks, then ARPAbet in alphabetical order, with three stresses per vowel.
VOWELS = "AA AE AH AO AW AY EH ER EY IH IY OW OY UH UW"
UNSTRESSED = "B CH D DH F G HH JH K L M N NG P R S SH T TH UW V W Y Z ZH"
PHONEMES = [
    *("<pad>", "<unk>", "<s>", "</s>"),
    *sorted(UNSTRESSED.split() + [vowel + stress for vowel in VOWELS.split() for stress in "012"]),
]
START, STOP = 2, 3
MOST_PHONEMES = 64  # far past any English word; it ends a decoder that loops


def load_weights() -> dict[str, np.ndarray]:
    # Importing g2p_en would start a download, so only find its folder.
    package = importlib.util.find_spec("g2p_en")
    if package is None or package.origin is None:
        sys.exit('This example needs the g2p-en package: pip install -e ".[g2p]"')
    with np.load(Path(package.origin).with_name("checkpoint20.npz")) as archive:
        return dict(archive)


def plain_letters(text: str) -> str:
    """Without case, accents or apostrophes."""
    return UNSPOKEN.sub("", unicodedata.normalize("NFKD", text).casefold()).translate(RESPELLED)


def can_spell(word: str) -> bool:
    return bool(re.fullmatch("[a-z]+", plain_letters(word)))


def spell(words: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The words as a ragged batch of letter ids."""
    letters = plain_letters(END_OF_WORD.join(words)) + END_OF_WORD
    if other := re.search(f"[^a-z{END_OF_WORD}]", letters):
        raise ValueError(f"the model has no letter for {other[0]!r}")
    ids = np.frombuffer(letters.translate(LETTER_IDS).encode(), np.uint8)
    return ids, np.concatenate([[0], np.flatnonzero(ids == ord(END_OF_WORD)) + 1])


class Pronouncer:
    def __init__(self, weights: Mapping[str, np.ndarray], precision: str = "full") -> None:
        def model(part: str) -> sk.EmbeddedGRU:
            gru = sk.GRU(*(weights[f"{part}_{name}"] for name in ("w_ih", "w_hh", "b_ih", "b_hh")))
            return gru.with_precision(precision).with_embedding(weights[f"{part}_emb"])

        self.encoder, self.decoder = model("enc"), model("dec")
        self.head = sk.Dense(weights["fc_w"], weights["fc_b"])

    def __call__(self, words: list[str]) -> list[list[str]]:
        ids, offsets = spell(words)
        h = self.encoder.final_state(ids, offsets)
        results: list[list[str]] = [[] for _ in words]
        unfinished, previous = results, np.full(len(words), START)
        for _ in range(MOST_PHONEMES):
            self.decoder.step(previous, h, out=h)
            previous = self.head(h).argmax(axis=1)
            phonemes = previous.tolist()
            if STOP in phonemes:
                going = [i for i, phoneme in enumerate(phonemes) if phoneme != STOP]
                if not going:
                    break
                unfinished, h, previous = [unfinished[i] for i in going], h[going], previous[going]
                phonemes = previous.tolist()
            for result, phoneme in zip(unfinished, phonemes, strict=True):
                result.append(PHONEMES[phoneme])
        return results


def read_words(arguments: list[str], file: Path | None) -> list[str]:
    text = " ".join(arguments)
    if file:
        try:
            text += " " + file.read_text(encoding="utf-8-sig")
        except OSError as error:
            sys.exit(f"Cannot read {file}: {error.strerror}.")
        except UnicodeDecodeError as error:
            sys.exit(f"{file} is not UTF-8 text (byte {error.start}); save it as UTF-8.")
    text = text.replace("\N{SOFT HYPHEN}", "")
    # A word may hold apostrophes and accents; anything else separates words.
    words = re.findall(r"(?:[^\W\d_]|[\u0300-\u036f]|(?<=\w)['\u2019](?=\w))+", text)
    if skipped := [word for word in words if not can_spell(word)]:
        print(f"Skipping {len(skipped)} words with unknown letters: {skipped[0]}", file=sys.stderr)
        words = list(filter(can_spell, words))
    return words or sys.exit("The input has no words to pronounce.")


def utf8(argument: str) -> str:
    """In an ASCII locale, Python leaves an argument's other bytes undecoded."""
    return argument.encode(errors="surrogateescape").decode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "words", nargs="*", type=utf8, help="words to pronounce; a few are built in"
    )
    parser.add_argument("--file", type=Path, help="a UTF-8 text file of more words")
    parser.add_argument("--batch", type=int, default=1024, help="words at once (%(default)s)")
    parser.add_argument("--precision", choices=["full", "int16", "int8"], default="full")
    args = parser.parse_args()
    if args.batch < 1:
        parser.error("--batch must be at least 1")
    words = read_words(args.words or ([] if args.file else DEFAULT_WORDS), args.file)
    pronounce = Pronouncer(load_weights(), args.precision)
    sys.stdout.reconfigure(encoding="utf-8")  # the locale's encoding may have no accents

    seconds = 0.0
    for first in range(0, len(words), args.batch):
        batch = words[first : first + args.batch]
        start = time.perf_counter()
        results = pronounce(batch)
        seconds += time.perf_counter() - start
        for word, phonemes in zip(batch, results, strict=True):
            print(f"{word}\t{' '.join(phonemes)}")
    info = sk.info()
    print(
        f"{len(words) / seconds:,.0f} words a second "
        f"(target {info['target']}, {info['matmul']} products, threads: {info['threads']})",
        file=sys.stderr,
    )


if __name__ == "__main__":
    main()
