import importlib.util
import os

import pytest

import g2p
from support import TESTS, run_python

EXAMPLES = TESTS.parent / "examples"

needs_g2p = pytest.mark.skipif(
    not os.environ.get("CI") and not importlib.util.find_spec("g2p_en"), reason="needs g2p-en"
)


@needs_g2p
def test_g2p_pronounces_its_built_in_words():
    result = run_python(EXAMPLES / "g2p.py")
    assert "sequence\tS IY1 K W AH0 N S\n" in result.stdout
    assert "words a second" in result.stderr


@needs_g2p
def test_g2p_gives_the_same_phonemes_in_any_batch():
    pronounce = g2p.Pronouncer(g2p.load_weights())
    words = ["a", "cat", "Cät", "don't", "internationalization"]
    results = pronounce(words)
    assert results == [pronounce([word])[0] for word in words]
    assert results[1] == results[2] == ["K", "AE1", "T"]


def test_g2p_reads_files_as_people_save_them(tmp_path):
    file = tmp_path / "words.txt"
    file.write_bytes("\ufeffCafé, don\u2019t;\r\n\r\n'naïve' 42 中文".encode())
    assert g2p.read_words([], file) == ["Café", "don\u2019t", "naïve"]
    for content, message in ((b"caf\xe9", "not UTF-8"), (b" \n", "no words")):
        file.write_bytes(content)
        with pytest.raises(SystemExit, match=message):
            g2p.read_words([], file)
