import os
import re
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import seqkern as sk
from support import TESTS, assert_close, optional, random_batch, random_stack, run_python

pa, pq, distributed, safetensors, _ = map(
    optional, ["pyarrow", "pyarrow.parquet", "distributed", "safetensors.numpy", "tqdm"]
)
example = optional("encode_parquet")
SCRIPT = TESTS.parent / "examples/encode_parquet.py"


@pytest.fixture
def job(rng, tmp_path):
    """A model, and two files of 12 row groups in all."""
    stack = random_stack(rng, ["both", "both"], 3, 4)
    state = {"table": rng.standard_normal((20, 3), np.float32)}
    for depth, pair in enumerate(stack.layers):
        for gru, suffix in zip(pair, ["", "_reverse"], strict=True):
            state |= {f"rnn.{k}_l{depth}{suffix}": v for k, v in gru.weights._asdict().items()}
    np.savez(tmp_path / "model.npz", **state)
    safetensors.save_file(state, tmp_path / "model.safetensors")
    offsets = sk.offsets_from_lengths(rng.integers(0, 6, 120))
    ids = rng.integers(0, 20, offsets[-1])
    x = state["table"][ids]
    rows = [sequence.tolist() for sequence in sk.split(x, offsets)]
    names = [f"{i:04}" for i in range(120)]
    table = pa.table({"name": names, "ids": sk.split(ids, offsets), "rows": rows})
    (tmp_path / "in").mkdir()
    for i, name in enumerate(["part.2.parquet", "part.10.parquet"]):
        pq.write_table(table.slice(60 * i, 60), tmp_path / "in" / name, row_group_size=10)

    def check():
        result = pq.read_table(tmp_path / "out")
        assert result["name"].to_pylist() == names
        states = sk.from_arrow(result["state"]).values.reshape(120, 8)
        assert_close(states, np.hstack(stack.final_state(x, offsets)[2:]))

    def arguments(*more, model="model.npz"):
        common = "--model", tmp_path / model, "--prefix", "rnn", "--batch", 4
        common += "--keep", "name", "name"
        return list(map(str, [SCRIPT, tmp_path / "in", tmp_path / "out", *common, *more]))

    return SimpleNamespace(arguments=arguments, check=check)


def test_feature_rows_on_the_default_cluster(job):
    result = run_python(*job.arguments("--column", "rows", "--workers", 2))
    assert "120/120" in result.stderr
    job.check()


def test_bad_data_is_named_and_leaves_nothing(job, tmp_path):
    pq.write_table(pa.table({"name": ["a"], "ids": [[20]]}), tmp_path / "in/0.parquet")
    arguments = job.arguments("--column", "ids", "--embedding", "table", "--workers", 1)
    result = run_python(*arguments, check=False)
    assert result.returncode == 1
    assert "Cannot encode" in result.stderr and "x[0] = 20 is out of range" in result.stderr
    assert not list(tmp_path.glob("out*"))


def test_token_ids_on_a_running_cluster(job, tmp_path):
    with distributed.LocalCluster(n_workers=1, dashboard_address="127.0.0.1:0") as cluster:
        options = (
            "--column",
            "ids",
            "--embedding",
            "table",
            "--scheduler",
            cluster.scheduler_address,
        )
        arguments = job.arguments(*options, model="model.safetensors")
        assert "Traceback" not in run_python(*arguments).stderr
        job.check()

        (tmp_path / "out").rename(tmp_path / "earlier")
        pq.write_table(
            pa.table({"name": ["a", "b"], "ids": [[1], None]}), tmp_path / "in/1.parquet"
        )
        result = run_python(*arguments, check=False)
    assert result.returncode == 1
    assert "1.parquet, row group 0, in the batch from row 0: array[1] is null" in result.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--column", "text"], "no column 'text'"),
        (["--column", "ids"], "name their --embedding"),
        (["--column", "ids", "--embedding", "words"], "has no 'words'"),
        (["--column", "rows", "--model", "model.pt"], "safetensors or .npz"),
        (["--column", "rows"], "already exists"),
    ],
)
def test_mistakes_are_named_before_any_work(job, tmp_path, monkeypatch, options, message):
    (tmp_path / "out").mkdir()
    monkeypatch.setattr(sys, "argv", job.arguments(*options))
    with pytest.raises(SystemExit, match=message):
        example.main()


@pytest.mark.parametrize("name", ["model.npz", "model.safetensors"])
@pytest.mark.parametrize("kept", [0, 3, 200, -1])
def test_a_cut_model_file_is_named(job, tmp_path, monkeypatch, name, kept):
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:kept])
    monkeypatch.setattr(sys, "argv", job.arguments("--column", "rows", model=name))
    with pytest.raises(SystemExit, match=f"{name} is not a readable"):
        example.main()


def test_a_repeated_input_column_is_named(job, tmp_path, monkeypatch):
    table = pa.table([["a"], ["b"], [[[0.0] * 3]]], names=["name", "name", "rows"])
    pq.write_table(table, tmp_path / "in/part.3.parquet")
    monkeypatch.setattr(sys, "argv", job.arguments("--column", "rows"))
    with pytest.raises(SystemExit, match="several columns named 'name'"):
        example.main()


@pytest.mark.skipif(sys.platform == "win32", reason="signals a process group")
def test_ctrl_c_leaves_nothing_and_prints_no_traceback(job, tmp_path):
    table = pa.table({"name": ["a"] * 10**5, "ids": [[1]] * 10**5})
    pq.write_table(table, tmp_path / "in/part.3.parquet")
    options = "--column", "ids", "--embedding", "table", "--workers", 1
    command = [sys.executable, *job.arguments(*options)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as process:
        seen = b""
        while not re.search(rb"\| [1-9]\d*/", seen):  # until the bar has moved
            seen += (more := process.stderr.read1())
            assert more, seen
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does, to the workers too
        seen += process.stderr.read()
    assert process.returncode == 130
    assert b"Interrupted" in seen and b"Traceback" not in seen, seen.decode()
    assert not list(tmp_path.glob("out*"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("name", ["encode_parquet", "g2p", "speaker_embedding"])
def test_ctrl_c_during_the_imports_prints_no_traceback(name, tmp_path):
    (tmp_path / "numpy.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)")
    result = run_python(SCRIPT.with_stem(name), check=False, PYTHONPATH=str(tmp_path))
    assert (result.returncode, result.stderr) == (-signal.SIGINT, "")


def test_models_from_seqkerns_own_files(rng, tmp_path):
    stack, table = random_stack(rng, ["reverse"], 3, 4, form="lstm"), rng.random((9, 3))
    expected, layer = stack.final_state(table[[3, 8, 1]]).h[0], stack.layers[0]
    options = {"model": tmp_path / "m.npz", "column": "ids", "keep": [], "batch": 1}
    for value, prefix, embedding in (
        (layer.with_embedding(table), "", None),
        ({"encoder": stack, "table": table, "labels": ["a"]}, "encoder", "table"),
    ):
        sk.save(options["model"], value)
        args = SimpleNamespace(prefix=prefix, embedding=embedding, **options)
        encoded = example.make_encoder(args).encode(pa.record_batch({"ids": [[3, 8, 1]]}))
        assert_close(sk.from_arrow(encoded["state"]).values, expected)
    args.prefix = "labels"
    with pytest.raises(ValueError, match=r"no GRU or LSTM among \['encoder'"):
        example.make_encoder(args)


def test_an_lstm_saved_beside_its_table_with_no_prefix(tmp_path):
    torch = optional("torch")
    lstm, table = torch.nn.LSTM(3, 4, 2, bidirectional=True), torch.randn(9, 3)
    np.savez(
        tmp_path / "m.npz",
        table=table.numpy(),
        **{k: v.numpy() for k, v in lstm.state_dict().items()},
    )
    options = {"prefix": "", "embedding": "table", "column": "ids", "keep": [], "batch": 1}
    encoder = example.make_encoder(SimpleNamespace(model=tmp_path / "m.npz", **options))
    encoded = encoder.encode(pa.record_batch({"ids": [[3, 8, 1]]}))
    _, (h, _) = lstm(table[[3, 8, 1]])
    assert_close(sk.from_arrow(encoded["state"]).values, h[2:].detach().ravel())


def test_memory_follows_the_batch_and_not_the_row_group(rng, tmp_path, monkeypatch):
    x, offsets = random_batch(rng, [50] * 20_000, 8)
    rows = pa.FixedSizeListArray.from_arrays(x.ravel(), 8)
    pq.write_table(pa.table({"x": pa.LargeListArray.from_arrays(offsets, rows)}), tmp_path / "in")
    before, held = pa.total_allocated_bytes(), []
    worker = SimpleNamespace(log_event=lambda *_: held.append(pa.total_allocated_bytes() - before))
    monkeypatch.setattr(distributed, "get_worker", lambda: worker)
    encoder = example.Encoder(random_stack(rng, ["forward"], 8, 4), 1, "x", [], 200)
    example.encode_row_group(encoder, tmp_path / "in", 0, tmp_path / "out", "progress")
    assert len(held) == 100
    assert max(held) < x.nbytes / 4
