import io
import json
import pickle
import struct
import tracemalloc
import zipfile
import zlib

import numpy as np
import pytest

import seqkern as sk
from files.contents import assert_same, ramp

VALUE = {"gru": sk.GRU(ramp(3, 2), ramp(3, 1)), "name": "x"}


def saved(value=VALUE):
    file = io.BytesIO()
    sk.save(file, value)
    return file.getvalue()


def load(data):
    return sk.load(io.BytesIO(data))


def members_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members, compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def described_as(description, value=VALUE):
    """A file with another description, and checksums that fit it."""
    text = description if isinstance(description, str) else json.dumps(description)
    members = members_of(saved(value)) | {"value.json": text.encode()}
    del members["seqkern.json"]
    index = {"version": 1, "crc32": {name: zlib.crc32(data) for name, data in members.items()}}
    return zipped(members | {"seqkern.json": json.dumps(index)})


def array(number=0, dtype="<f4", shape=(3, 2)):
    return {"array": {"number": number, "dtype": dtype, "shape": shape}}


def test_a_cut_at_any_byte_is_named():
    inner = np.frombuffer(saved("inner"), np.uint8)  # its end looks like the end of the file
    data = saved([inner, ramp(3)])
    for size in range(len(data)):
        with pytest.raises(ValueError, match="cut short"):
            load(data[:size])


def test_no_changed_byte_changes_the_result():
    data, refused = saved(), 0
    for place in range(len(data)):
        for bits in (1, 0x80):
            changed = bytearray(data)
            changed[place] ^= bits
            try:
                result = load(changed)
            except ValueError as error:
                assert "altered" in str(error) or place >= len(data) - 22  # the end record
                refused += 1
            else:  # a date, or another field that nothing reads
                assert_same(result, VALUE)
    assert refused > len(data)


def test_a_file_that_was_sent_as_text():
    data = saved()
    for changed in (
        data.replace(b"\n", b"\r\n"),
        data.decode("latin-1").encode(),
        b"\xef\xbb\xbf" + data,
    ):
        with pytest.raises(ValueError, match="altered"):
            load(changed)
    assert_same(load(data + b"\n"), VALUE)


def test_members_that_a_zip_tool_changed():
    members = members_of(saved())
    assert_same(load(zipped(members)), VALUE)
    relu = members["value.json"].replace(b'"tanh"', b'"relu"')
    for changed in (
        members | {"0.npy": members["0.npy"][:-4] + bytes(4)},
        members | {"0.npy": members["1.npy"], "1.npy": members["0.npy"]},
        members | {"value.json": relu},
        members | {"seqkern.json": b"[]"},
        *({k: v for k, v in members.items() if k != lost} for lost in members),
    ):
        with pytest.raises(ValueError, match="altered"):
            load(zipped(changed))
    with pytest.raises(ValueError, match=r"altered.*compressed"):
        load(zipped(members, zipfile.ZIP_DEFLATED))


def test_newer_files(tmp_path):
    (path := tmp_path / "next.npz").write_bytes(zipped({"seqkern.json": '{"version": 2}'}))
    with pytest.raises(ValueError, match=r"next\.npz' was saved by a newer seqkern.*version 2"):
        sk.load(path)
    with pytest.raises(ValueError, match=r"newer.*'os\.getcwd'"):
        load(described_as({"os.getcwd": {}}))
    with pytest.raises(ValueError, match=r"newer.*option 'arity'"):
        load(described_as({"CodeTree.balanced": {"num_classes": 3, "arity": 4}}))


def test_other_kinds_of_file():
    np.savez(plain := io.BytesIO(), w=ramp(2))
    with pytest.raises(ValueError, match=r"did not write\. numpy\.load"):
        sk.load(plain)
    assert_same(np.load(io.BytesIO(plain.getvalue()))["w"], ramp(2))
    with pytest.raises(ValueError, match=r"not a file from seqkern\.save"):
        load(pickle.dumps(VALUE))
    with pytest.raises(ValueError, match=r"begins b'version https://git-lfs"):
        load(b"version https://git-lfs.github.com/spec/v1\n")


@pytest.mark.parametrize(
    "description",
    [
        array(shape=[2**28]),
        array(shape=[2**40, 2**40]),
        array(shape=[2**62] * 10**4),
        array(shape=[-3, -2]),
        array(shape=["3"]),
        array(dtype="<U100000000", shape=[1]),
        array(dtype="O"),
        array(dtype="i4,("),
        array(number=7),
        [array(), array()],
        {"array": 1},
        {"scalar": {"dtype": "<f4", "hex": "00"}},
        {"dict": []},
        {"dict": {}, "tuple": []},
        {"GRU": {"weight_ih": array()}},
        {"GRUStack": {"layers": 5}},
        {"CodeTree.from_links": {"links": [[0, 0]]}},
        {"CodeTree.from_links": {"links": array(dtype="<i8", shape=[2**28, 0])}},
        {"CodeTree.balanced": {"num_classes": 2**80}},
        {
            "EmbeddedGRU": {
                "model": {
                    "GRU": {
                        "weight_ih": array(0, shape=[3, 0]),
                        "weight_hh": array(1, shape=[3, 1]),
                    }
                },
                "table": array(2, shape=[2**27, 0]),
            }
        },
        pytest.param("[" * 100 + "]" * 100, id="deep"),
        pytest.param("[" * 10**5, id="deeper"),
    ],
)
def test_impossible_contents_are_refused_in_little_memory(description):
    data = described_as(description, [ramp(3, 2)] * 3)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"altered|over the limit"):
            load(data)
        assert tracemalloc.get_traced_memory()[1] < 1 << 23
    finally:
        tracemalloc.stop()


def test_a_small_file_may_not_take_vast_memory():
    layer = sk.LSTM(np.ones((400, 1), "f"), np.ones((400, 100), "f"))
    embedded = sk.LSTMStack([(layer, layer._changed(reverse=True))]).with_embedding(ramp(30_000, 1))
    empty = sk.Dense(np.ones((10_000, 0)))
    for value in embedded, [empty] * 500:
        sk.save(file := io.BytesIO(), value)
        tracemalloc.start()
        with pytest.raises(ValueError, match=r"over the limit of .* pass a larger max_bytes"):
            sk.load(file, max_bytes=None if value is not embedded else 9e7)
        assert tracemalloc.get_traced_memory()[1] < (5e6 if value is embedded else 6e7)
        tracemalloc.stop()
        assert repr(sk.load(file, max_bytes=np.inf)) == repr(value)
    sk.save(file := io.BytesIO(), layer.with_embedding(ramp(100_000, 1)))
    with pytest.raises(ValueError, match="take at least 160,"):
        sk.load(file)
    with pytest.raises(ValueError, match="max_bytes must be"):
        sk.load(file, max_bytes=np.nan)


def test_a_table_of_contents_that_claims_gigabytes():
    data = bytearray(saved())
    struct.pack_into("<II", data, data.index(b"PK\x01\x02") + 20, 2**31, 2**31)
    with pytest.raises(ValueError, match=r"claims 2147\d+ bytes"):
        load(data)
