import re
import unicodedata

import pytest

import g2p
from support import optional, run_python

from .scripts import ASCII_LOCALE, EXAMPLES, needs_files_of

needs_g2p = needs_files_of("g2p_en")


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


def test_g2p_drops_no_letter(capsys):
    words = g2p.read_words(["Søren Encyclopædia ŁÓDŹ Straße Ǿ co\xadop Bak\u0131 βeta"], None)
    plain = ["soren", "encyclopaedia", "lodz", "strasse", "o", "coop", "baki"]
    assert g2p.spell(words)[0].tolist() == g2p.spell(plain)[0].tolist()
    assert "1 words with unknown letters: βeta" in capsys.readouterr().err
    with pytest.raises(ValueError, match="no letter for 'β'"):
        g2p.spell(["βeta"])


@needs_g2p
def test_g2p_in_an_ascii_locale():
    assert run_python(EXAMPLES / "g2p.py", "Cät", **ASCII_LOCALE).stdout == "Cät\tK AE1 T\n"


def test_the_language_model_keeps_words_whole_and_lines_apart():
    optional("tqdm")
    example = optional("language_model")
    for form in ("NFC", "NFD"):
        text = unicodedata.normalize(form, "Naïve café\r\nहिन्दी भाषा\n\nIt's so. Yes")
        sentences = [["naïve", "café"], ["हिन्दी", "भाषा"], ["it's", "so", "."], ["yes"]]
        assert example.tokenize(text) == sentences
        assert example.tokenize(example.unwrap(text))[0] == sentences[0] + sentences[1]


def test_the_language_model_on_short_lines_in_an_ascii_locale(tmp_path):
    optional("tqdm")
    (tmp_path / "text").write_text("".join(f"café crème {i}\n" for i in range(40)), "utf-8")
    arguments = EXAMPLES / "language_model.py", tmp_path / "text", "--prompt", "café"
    assert "After 'café': crème" in run_python(*arguments, "--epochs", 20, **ASCII_LOCALE).stdout


def test_the_language_model_gains_from_its_clustered_tree():
    optional("tqdm")
    output = run_python(EXAMPLES / "language_model.py").stdout
    huffman, clustered = map(float, re.search(r"(\S+) on Huffman's tree, (\S+)", output).groups())
    assert clustered < 0.98 * huffman < 120
    assert all(label in output for label in ("After 'the", "A sample:"))


@pytest.mark.parametrize(("content", "message"), [(b"", "0 different"), (b"\xff\xfe", "not UTF-8")])
def test_the_language_model_explains_a_bad_file(tmp_path, content, message):
    optional("tqdm")
    (tmp_path / "text").write_bytes(content)
    result = run_python(EXAMPLES / "language_model.py", tmp_path / "text", check=False)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr
