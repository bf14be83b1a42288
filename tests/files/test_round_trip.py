import collections
import gzip
import io
import os
import sys
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import seqkern as sk
from files.contents import assert_same, ramp, version_1
from seqkern._immutable import Immutable
from seqkern.files import _archive, _targets, _values
from support import TESTS, run_code

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files")


def round_trip(value):
    file = io.BytesIO()
    sk.save(file, value)
    return sk.load(file)


def test_everything_comes_back(tmp_path):
    sk.save(tmp_path / "模型", version_1())
    assert os.listdir(tmp_path) == ["模型"]
    assert_same(sk.load(str(tmp_path / "模型")), version_1())


def test_a_file_of_each_format_version_opens():
    assert _archive.VERSION == 1
    assert_same(sk.load(TESTS / "files" / "version_1.npz"), version_1())


def test_every_public_model_can_be_saved():
    classes = [each for name in sk.__all__ if isinstance(each := getattr(sk, name), type)]
    assert {each for each in classes if issubclass(each, Immutable)} == set(_values._MODELS)


def test_loaded_models_give_the_same_bits():
    for model in version_1()["embedded"]:
        assert_same(round_trip(model)([3, 0, 1], [0, 1, 3]), model([3, 0, 1], [0, 1, 3]))


TEXT = st.text(st.characters(exclude_categories=())) | st.sampled_from(
    ["", "dict", "array", "GRU", "../x", "a/b", "a\0b", "0.npy", "file", "1", "\ud83d\ude00"]
)
DTYPES = arrays.scalar_dtypes().map(lambda dtype: dtype.newbyteorder("="))
LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    TEXT,
    DTYPES.flatmap(arrays.from_dtype),
    arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=3)),
)


@given(
    st.recursive(
        LEAVES,
        lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(TEXT, inner),
        max_leaves=8,
    )
)
def test_any_nesting_and_any_keys(value):
    assert_same(round_trip(value), value)


def test_any_layout_gives_a_writable_native_array():
    whole = ramp(700, 300)  # several chunks
    for array in (whole.T, whole[::-2, ::3], whole.astype(">f4"), np.broadcast_to(whole[0, 0], 5)):
        loaded = round_trip(array)
        assert_same(loaded, array.astype(np.float32))
        assert loaded.flags.writeable and loaded.flags.c_contiguous and loaded.flags.aligned


def test_other_containers_come_back_plain():
    pair = collections.namedtuple("Pair", "a b")(1, np.str_("x"))
    assert_same(round_trip(collections.OrderedDict(z=pair, a=1)), {"z": (1, "x"), "a": 1})
    assert round_trip(1 + 2j) == 1 + 2j


def test_numpy_reads_the_arrays_and_equal_values_give_equal_files(tmp_path):
    for name in "ab":
        sk.save(tmp_path / name, {"w": ramp(2, 3).T})
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    with np.load(tmp_path / "a") as file:
        assert_same(file["0"], ramp(2, 3).T)


class Subclass(sk.GRU):
    pass


def holds_itself():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        ({"a": [1, {2}]}, TypeError, r"value\['a'\]\[1\] is a set"),
        ({"a": {1: "x"}}, TypeError, r"value\['a'\] has the key 1"),
        (np.array([None]), TypeError, "dtype object"),
        (np.zeros(1, "i4,O"), TypeError, "dtype"),
        (np.ma.array([1, 2], mask=[0, 1]), TypeError, "masked"),
        (Subclass(ramp(3, 1), ramp(3, 1)), TypeError, "Subclass"),
        (holds_itself(), ValueError, "holds itself"),
    ],
)
def test_what_cannot_come_back_is_refused_before_writing(value, error, message, tmp_path):
    with pytest.raises(error, match=message):
        sk.save(tmp_path / "model.npz", value)
    assert not os.listdir(tmp_path)


def test_the_advice_for_other_arrays_works():
    class Tensor:
        def __array__(self, dtype=None, copy=None):
            return ramp(2)

    with pytest.raises(TypeError, match=r"numpy\.asarray"):
        round_trip(Tensor())
    assert_same(round_trip(np.asarray(Tensor())), ramp(2))


def test_bad_paths(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"model\.npz"):
        sk.save(tmp_path / "absent" / "model.npz", 1)
    with pytest.raises(ValueError, match="folder"):
        sk.save(tmp_path, 1)
    with pytest.raises(TypeError, match="path must be a path or a binary file, not dict"):
        sk.save({"swapped": 1}, "model.npz")
    with pytest.raises(TypeError, match="not StringIO"):
        sk.load(io.StringIO())


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_failed_save_keeps_the_old_file(error, tmp_path, monkeypatch):
    def fail(member, array):
        member.write(b"half")
        assert sk.load(path) == "old"  # as after a crash here
        raise error

    sk.save(path := tmp_path / "model.npz", "old")
    monkeypatch.setattr(_archive, "_write_array", fail)
    with pytest.raises(type(error)):
        sk.save(path, ramp(3))
    assert sk.load(path) == "old" and os.listdir(tmp_path) == ["model.npz"]


@posix_only
def test_links_permissions_and_pipes_are_kept(tmp_path):
    real, link, plain, pipe = (tmp_path / name for name in ("real", "link", "plain", "pipe"))
    sk.save(real, 1)
    plain.touch()
    assert real.stat().st_mode == plain.stat().st_mode
    real.chmod(0o600)
    link.symlink_to(real)
    sk.save(link, 2)
    assert link.is_symlink() and sk.load(real) == 2 and real.stat().st_mode & 0o777 == 0o600
    os.mkfifo(pipe)
    with pytest.raises(ValueError, match="regular file"):
        sk.save(pipe, 1)
    assert pipe.is_fifo()


@pytest.mark.parametrize("mode", ["r+b", "ab", "a+b"])
@pytest.mark.parametrize("before", [b"", bytes(10**5)], ids=["empty", "longer"])
def test_a_save_into_an_open_file_loads_whatever_it_held(tmp_path, mode, before):
    (path := tmp_path / "m.npz").write_bytes(before)
    with open(path, mode) as file:
        file.seek(0)
        sk.save(file, np.ones(1000))
        with pytest.raises(ValueError, match=r"call seek\(0\) first"):
            sk.save(file, "refused")
        assert sk.load(path).sum() == 1000
        file.seek(0)
        sk.save(file, "new")
    assert sk.load(path) == "new"


def test_a_save_through_a_compressor(tmp_path):
    with gzip.open(tmp_path / "m.gz", "wb") as file:
        sk.save(file, "value")
    assert sk.load(io.BytesIO(gzip.decompress((tmp_path / "m.gz").read_bytes()))) == "value"
    if os.name == "posix":
        with gzip.open(tmp_path / "m.gz", "ab") as file, pytest.raises(ValueError, match="'wb'"):
            sk.save(file, "behind the first")


def test_a_save_into_a_file_that_takes_a_little_at_a_time(tmp_path):
    class Slow(io.FileIO):
        def write(self, data):
            return super().write(data[:100])

    with Slow(tmp_path / "m.npz", "w") as file:
        sk.save(file, np.ones(1000))
    assert sk.load(tmp_path / "m.npz").sum() == 1000


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid(), reason="it needs root")
def test_a_file_keeps_its_owner_and_group(tmp_path):
    sk.save(path := tmp_path / "m.npz", 1)
    os.chown(path, 1234, 5678)
    sk.save(path, 2)
    assert (path.stat().st_uid, path.stat().st_gid, sk.load(path)) == (1234, 5678, 2)


@pytest.mark.skipif(sys.platform == "win32", reason="a dead save stays for a minute there")
def test_killed_saves_are_cleared_and_live_ones_are_not(tmp_path):
    with _targets.replacing(str(tmp_path / "slow.npz")) as live:
        for step in range(3):
            run_code(f"""
                import os, seqkern as sk
                os.fsync = lambda _: os._exit(0)
                sk.save({str(tmp_path / f"{step}.npz")!r}, 1)
            """)
            assert len(os.listdir(tmp_path)) == 2
        run_code(f"import seqkern as sk; sk.save({str(tmp_path / 'last.npz')!r}, 1)")
        live.write(b"whole")
    assert sorted(os.listdir(tmp_path)) == ["last.npz", "slow.npz"]


def test_an_array_that_another_thread_updates_still_loads(tmp_path):
    states, done = np.zeros(1 << 19), threading.Event()

    def update():
        while not done.is_set():
            np.add(states, 1, out=states)

    (thread := threading.Thread(target=update)).start()
    try:
        for _ in range(3):
            sk.save(tmp_path / "states.npz", states)
            assert sk.load(tmp_path / "states.npz").max() <= states.max() + 1
    finally:
        done.set()
        thread.join()
