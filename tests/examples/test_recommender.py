import re

import pytest

import seqkern as sk
from support import optional, run_python

from .scripts import ASCII_LOCALE, EXAMPLES, needs_files_of

CLEAN = "user,item,time\n007,NA,2024-03-13\nZoë,b,2024-01-02\n007,c,2024-02-01\n"
EVENTS = [["Zoë", "b"], ["007", "c"], ["007", "NA"]]


@pytest.fixture
def example():
    optional("tqdm")
    optional("pandas")
    return optional("recommender")


@pytest.fixture
def read(example, tmp_path):
    def read(text, time_format=None, encoding="utf-8"):
        (tmp_path / "events.csv").write_bytes(text.encode(encoding))
        events = example.read_events(tmp_path / "events.csv", example.ROLES, time_format)
        return events.to_numpy().tolist()

    return read


def with_dates(spelling):
    return re.sub(r"(\d{4})-(\d\d)-(\d\d)", spelling, CLEAN)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n"),
        CLEAN.replace(",", "\t") + "\t\t\n\n",
        CLEAN.replace(",", " , ").replace("user", "User ID"),
        with_dates(r"\3.\2.\1"),
        with_dates(r"\2/\3/\1 10:00"),
        with_dates(r"\1/\2/\3"),
        with_dates(r"\1\2\3"),
        with_dates(r"\1-\2-\3T10:00:00+\2:00"),
        "time,item,user\n100,NA,007\n9,b,Zoë\n9,c,007\n",
    ],
)
def test_tables_as_people_save_them(read, text):
    assert read(text) == EVENTS


def test_parquet_gives_the_same_events(example, tmp_path):
    pandas = optional("pandas")
    optional("pyarrow")
    table = pandas.DataFrame(EVENTS, columns=["user", "item"])
    table["time"] = pandas.to_datetime([1, 2 * 10**9, 2 * 10**9 + 1])
    table[::-1].to_parquet(tmp_path / "events.parquet")
    events = example.read_events(tmp_path / "events.parquet", example.ROLES, None)
    assert events.to_numpy().tolist() == EVENTS


def test_day_and_month_are_never_guessed(read):
    text = with_dates(r"\3/\2/\1").replace("13/", "12/")
    with pytest.raises(SystemExit, match=r"day or month first.*--time-format"):
        read(text)
    assert read(text, "%d/%m/%Y") == EVENTS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Purchases in 2024\n" + CLEAN, "header"),
        ("Purchases,,\n" + CLEAN, "the first row must be the header"),
        ("", "header"),
        ("user,item,time\n", "no rows"),
        (CLEAN + "ann,,2024-05-05\n", "row 4 has no item"),
        (CLEAN + "ann,b,c,2024-05-05\n", "as many cells"),
        (CLEAN + "ann,b,soon\n", "'soon' in row 4 is not understood"),
        (CLEAN.replace("item", "film"), "begin with 'item'.*--columns"),
    ],
)
def test_a_bad_table_is_explained(read, text, message):
    with pytest.raises(SystemExit, match=message):
        read(text)


def test_another_encoding_is_explained(read):
    with pytest.raises(SystemExit, match="not UTF-8"):
        read(CLEAN, encoding="cp1252")


@needs_files_of("recbole")
@pytest.mark.usefixtures("example")
def test_movielens_gains_from_the_clustered_tree(tmp_path):
    output = run_python(EXAMPLES / "recommender.py", "--model", tmp_path / "model.npz").stdout
    popular, huffman, clustered = map(float, re.findall(r"^  (0\.\d+)", output, re.MULTILINE))
    assert 1.5 * popular < huffman < clustered
    assert sk.load(tmp_path / "model.npz")["output"][0].num_classes == 1682


@pytest.mark.usefixtures("example")
def test_only_unseen_items_are_served(tmp_path):
    seen = {"zoë": "abé", "bo": "abcé", "cy": "c"}
    rows = "".join(f"{user},{item},1\n" for user, items in seen.items() for item in items)
    (tmp_path / "events.csv").write_text("user,item,time\n" + rows, "utf-8")
    arguments = tmp_path / "events.csv", "--model", tmp_path / "model.npz"
    output = run_python(EXAMPLES / "recommender.py", *arguments, **ASCII_LOCALE).stdout
    offers = dict(re.findall(r"For (\w+): (.*)", output))
    assert (offers["zoë"], offers["bo"]) == ("c", "nothing unseen is left")
    assert sorted(offers["cy"].split(", ")) == ["a", "b", "é"]
