"""python -m seqkern.onnx"""

import re

import numpy as np
import pytest

from onnx_models import E, H, gru, helper, model, node, onnx, weights
from support import optional, run_python

from .sessions import noise

command = optional("seqkern.onnx.__main__")


@pytest.fixture(scope="module")
def way():
    """The command reports on plans, so they stay on."""


@pytest.fixture(autouse=True)
def folder(rng, tmp_path, monkeypatch):
    """Holds m.onnx: a GRU that seqkern runs, one that it does not, and a label."""
    nodes = [
        gru(name="encoder"),
        gru(outputs=["z"], name="odd", activations=["Sigmoid", "Softsign"]),
        node("ArgMax", "h", ["label"], axis=2),
    ]
    proto = model(nodes, weights(rng), [], "yz")
    describe = helper.make_tensor_value_info
    proto.graph.input.append(describe("x", onnx.TensorProto.FLOAT, ["steps", "batch", E]))
    proto.graph.input.append(describe("lengths", onnx.TensorProto.INT32, ["batch"]))
    proto.graph.output.append(describe("label", onnx.TensorProto.INT64, None))
    onnx.save(proto, tmp_path / "m.onnx")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(command, "_SECONDS_PER_TURN", 1e-4)


def test_the_report(capsys):
    command.main(["m.onnx"])
    report = capsys.readouterr().out
    assert f"Nodes that seqkern runs: 1\n  GRU, {E} to {H}: encoder\n" in report
    assert "Left to ONNX Runtime:\n  odd: activation 'Softsign' is not supported" in report
    assert (
        "On one thread, with made-up inputs: x (100, 1, 5) of noise, lengths (1,) of 100" in report
    )
    assert re.search(r"Where the time goes now, in float32: .*GRU \d+%", report)
    rows = re.findall(r"^(\w+) +[\d.]+ +[\d.]+x  (\S+), [01] of 1 labels differ$", report, re.M)
    errors = {precision: float(error) for precision, error in rows}
    assert list(errors) == ["full", "int16", "int8"]
    assert 0 < errors["full"] < 1e-5 and errors["int16"] < 1e-3 and errors["int8"] < 0.1


@pytest.mark.parametrize("named", [False, True])
def test_given_inputs_of_numpys_default_types(rng, capsys, named):
    arrays = {"x": rng.random((4, 2, E)), "lengths": [4, 2]}
    np.savez("in.npz", **arrays, more=1) if named else np.savez("in.npz", *arrays.values())
    command.main(["m.onnx", "--inputs", "in.npz", "--threads", "2"])
    assert "On 2 threads, with in.npz: x (4, 2, 5), lengths (2,)" in capsys.readouterr().out


def test_the_advice_on_shapes_works(rng, capsys):
    onnx.save(model([gru("WRB")], weights(rng), "x"), "open.onnx")
    with pytest.raises(SystemExit, match=r"cannot guess 'x'; give .* --shape"):
        command.main(["open.onnx"])
    command.main(["open.onnx", "--shape", f"x=3,2,{E}"])
    np.save("x.npy", noise(rng, 3, 2, E))
    command.main(["open.onnx", "--inputs", "x.npy"])
    assert capsys.readouterr().out.count("x (3, 2, 5)") == 2


def test_lengths_follow_the_shape_that_was_given(capsys):
    command.main(["m.onnx", "--shape", f"x=7,1,{E}"])
    assert "lengths (1,) of 7" in capsys.readouterr().out


def test_a_setting_is_asked_for_and_never_guessed(rng, capsys):
    proto = model([gru("WRB"), node("Neg", ["sr"], ["z"])], weights(rng), [], "y")
    proto.graph.input.append(helper.make_tensor_value_info("x", 1, ["steps", "batch", E]))
    proto.graph.input.append(helper.make_tensor_value_info("sr", onnx.TensorProto.INT64, []))
    onnx.save(proto, "vad.onnx")
    with pytest.raises(SystemExit, match="cannot guess 'sr'; give --value sr="):
        command.main(["vad.onnx"])
    with pytest.raises(SystemExit, match=r"0\.5 is not of type int64"):
        command.main(["vad.onnx", "--value", "sr=0.5"])
    with pytest.raises(SystemExit, match="2 numbers do not fill"):
        command.main(["vad.onnx", "--value", "sr=1,2"])
    command.main(["vad.onnx", "--value", "sr=16000"])
    assert "sr () of 16000" in capsys.readouterr().out
    # An input with a default takes a value too.
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.array(8000), "sr"))
    onnx.save(proto, "vad.onnx")
    np.savez("in.npz", x=noise(rng, 3, 1, E), sr=16000)
    for given in (["--value", "sr=16000"], ["--inputs", "in.npz"]):
        command.main(["vad.onnx", *given])
        assert ", sr ()" in capsys.readouterr().out


def test_outputs_that_are_not_finite_are_counted(rng, capsys):
    onnx.save(model([gru("WRB"), node("Log", "y", "z")], weights(rng), "x", "z"), "log.onnx")
    command.main(["log.onnx", "--shape", f"x=3,2,{E}"])
    report = capsys.readouterr().out
    assert "numbers are not finite" in report and "nan" not in report


def test_a_product_that_gains_only_in_integers(rng, capsys):
    onnx.save(model([node("MatMul", "xW", "y")], {"W": noise(rng, 200, 200)}, "x", "y"), "p.onnx")
    command.main(["p.onnx", "--shape", "x=2,200"])
    report = capsys.readouterr().out
    assert "MatMul, 200 to 200, in integers only: y" in report and "\nint8 " in report


@pytest.mark.parametrize(
    ("gain", "advice"), [(1.2, "not worth it"), (3, "judge that on real data")]
)
def test_an_error_that_shows_is_weighed_against_its_gain(rng, capsys, monkeypatch, gain, advice):
    nodes = [node("MatMul", "xW", "p"), node("Sign", "p", "y")]
    onnx.save(model(nodes, {"W": noise(rng, 200, 200) / 14}, "x", "y"), "p.onnx")
    x = noise(rng, 20, 200)
    x[:5] *= 1e9
    np.save("x.npy", x)
    seconds = {"ONNX Runtime": 1, "full": 1, "int16": 1, "int8": 1 / gain}
    monkeypatch.setattr(command, "_best_seconds", lambda *_: seconds)
    command.main(["p.onnx", "--inputs", "x.npy"])
    assert (
        "In int8, products by format: 1 int8\n  p: 25% of its rows took a finer one\n"
        f"  It changes the results, for {gain:.2f}x the speed of float32: {advice}.\n"
    ) in capsys.readouterr().out


def test_a_model_with_nothing_to_replace(capsys):
    onnx.save(model([node("Neg", "x", "y")], {}, "x", "y"), "none.onnx")
    command.main(["none.onnx"])
    assert "Only a run shows whether the whole model is planned" in capsys.readouterr().out
    command.main(["none.onnx", "--shape", "x=3,4"])
    report = capsys.readouterr().out
    assert report.startswith("Nodes that seqkern runs: none\n")
    assert "The whole model is planned: 1 nodes in 3 steps\n" in report and "speed-up" in report
    onnx.save(model([node("Hardmax", "x", "y")], {}, "x", "y"), "none.onnx")
    command.main(["none.onnx", "--shape", "x=3,4"])
    reason = "not planned: at its Hardmax node 'y', plans lack that operator"
    assert capsys.readouterr().out.endswith(f"The whole model is {reason}\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gone.onnx", "gone.onnx: No such file"),
        (".", r"\.: (Is a directory|Permission denied)"),
        ("empty", "empty: .*graph"),
        ("cut", "cut: .*Protobuf parsing failed"),
        ("text", "text: .*Protobuf parsing failed"),
        ("m.onnx --inputs gone.npz", "gone.npz: No such file"),
        ("m.onnx --inputs empty", "empty is not a whole .npz"),
        ("m.onnx --inputs text", "text is not a whole .npz"),
        ("m.onnx --inputs cut.npz", "cut.npz is not a whole .npz"),
        ("m.onnx --inputs objects.npz", "objects.npz is not a whole .npz"),
        ("m.onnx --inputs lacking.npz", "has no array 'lengths', only 'x'"),
        ("m.onnx --inputs floats.npz", "'lengths' is float64, but must be int32"),
        ("m.onnx --inputs nothing.npz", "'x' is empty"),
        ("m.onnx --inputs long.npz", "does not run on the inputs .*sequence_lens"),
        ("m.onnx --shape z=1", "has no input 'z', only 'x', 'lengths'"),
    ],
)
def test_bad_files_give_one_line(tmp_path, capfd, arguments, message):
    x = np.ones((2, 1, E))
    np.savez("objects.npz", x=np.array([{}]))
    np.savez("lacking.npz", x=x)
    np.savez("floats.npz", x=x, lengths=[1.5])
    np.savez("nothing.npz", x=x[:0], lengths=[0])
    np.savez("long.npz", x=x, lengths=[3])
    for name, whole in {"cut": "m.onnx", "cut.npz": "long.npz"}.items():
        (tmp_path / name).write_bytes((tmp_path / whole).read_bytes()[:300])
    (tmp_path / "empty").touch()
    (tmp_path / "text").write_text("version https://git-lfs.github.com/spec/v1\n", "utf-8")
    with pytest.raises(SystemExit, match=message) as stopped:
        command.main(arguments.split())
    assert "\n" not in stopped.value.code and capfd.readouterr().err == ""


def test_as_a_program():
    result = run_python("-m", "seqkern.onnx", "gone.onnx", check=False)
    lines = [line for line in result.stderr.splitlines() if "DXGI" not in line]  # Wine has none
    assert (result.returncode, lines) == (1, ["gone.onnx: No such file or directory"])
