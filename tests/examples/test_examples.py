import importlib.util
import os
import re

import pytest

import g2p
from support import TESTS, optional, run_python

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


def test_the_language_model_beats_a_unigram_model():
    optional("tqdm")
    output = run_python(EXAMPLES / "language_model.py", "--epochs", 1).stdout
    ours, unigram = re.search(r"perplexity: (\S+) \(unigram: (\S+)\)", output).groups()
    assert float(ours) < 0.7 * float(unigram)
    assert all(label in output for label in ("tokens a second", "After 'the", "A sample:"))


@pytest.mark.parametrize(("content", "message"), [(b"", "0 different"), (b"\xff\xfe", "not UTF-8")])
def test_the_language_model_explains_a_bad_file(tmp_path, content, message):
    optional("tqdm")
    (tmp_path / "text").write_bytes(content)
    result = run_python(EXAMPLES / "language_model.py", tmp_path / "text", check=False)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr
