import pytest

import chinese_tagger
from support import run_python

from .scripts import ASCII_LOCALE, EXAMPLES, needs_files_of

needs_jieba = needs_files_of("jieba")


@needs_jieba
def test_the_built_in_sentences_are_tagged():
    result = run_python(EXAMPLES / "chinese_tagger.py", PYTHONIOENCODING="ascii")
    assert "我们\tr\n明天\tTIME\n去\tv\n北京\tLOC\n参观\tv\n" in result.stdout
    assert "characters a second" in result.stderr


@needs_jieba
def test_arguments_in_an_ascii_locale():
    result = run_python(EXAMPLES / "chinese_tagger.py", "我们明天去北京", **ASCII_LOCALE)
    assert "北京\tLOC\n" in result.stdout


@needs_jieba
def test_any_batch_gives_the_same_words_and_keeps_every_character():
    tag = chinese_tagger.Tagger(chinese_tagger.model_folder())
    sentences = ["", "他在上海学习 Python 3.11", "好", "", "🙂𠮷野家 007", "今天天气很好。"]
    results = tag(sentences)
    assert results == [tag([sentence])[0] for sentence in sentences]
    assert ["".join(word for word, _ in pairs) for pairs in results] == sentences
    assert tag([]) == []


def test_files_are_read_as_people_save_them(tmp_path):
    file, text = tmp_path / "text.txt", "你好 \r\n\r\n\u3000再见"
    for saved, named in (("utf-8-sig", "utf-8"), ("utf-8", "utf-8"), ("gbk", "gb18030")):
        file.write_bytes(text.encode(saved))
        assert chinese_tagger.read_sentences([], file, named) == ["你好", "再见"]
    for content, message in ((text.encode("gbk"), "--encoding"), (b" \n", "no text")):
        file.write_bytes(content)
        with pytest.raises(SystemExit, match=message):
            chinese_tagger.read_sentences([], file, "utf-8")
