"""The session behaves as its parent class does: sources, options, threads and lifetime."""

import copy
import gc
import json
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from onnx_models import RUNTIME_ERRORS, gru, helper, lstm, model, node, onnx, runtime, weights
from seqkern._base import parallel
from support import assert_all_same, optional, run_code, same_bits

from .sessions import (
    InferenceSession,
    assert_same_outputs,
    checked_session,
    noise,
    options,
    run,
    usual_feeds,
)

prepared_module = optional("seqkern.onnx._prepared")
options_module = optional("seqkern.onnx._options")


@pytest.fixture
def proto(rng):
    return model([gru()], weights(rng))


@pytest.fixture
def agrees(rng, proto):
    """Checks a session against ONNX Runtime on `proto`."""
    feeds = usual_feeds(rng)
    expected = run(runtime.InferenceSession(proto.SerializeToString(), options()), feeds)

    def check(session, replaced=("y",)):
        assert session.replaced == list(replaced)
        assert_same_outputs(run(session, feeds), expected)
        return session

    return check


def save_apart(proto, path):
    external = {"save_as_external_data": True, "location": "m.data", "size_threshold": 0}
    onnx.save(copy.deepcopy(proto), path, **external)
    return path


def test_every_kind_of_source(proto, agrees, tmp_path):
    data, path = proto.SerializeToString(), tmp_path / "modèle 1.json"
    path.write_bytes(data)
    for source in (proto, data, path, str(path)):
        assert isinstance(agrees(InferenceSession(source)), runtime.InferenceSession)
    assert proto.SerializeToString() == data == path.read_bytes()


def test_external_data(proto, agrees, tmp_path, monkeypatch):
    path = save_apart(proto, tmp_path / "m.onnx")
    agrees(InferenceSession(path))
    monkeypatch.chdir(tmp_path)
    agrees(InferenceSession("m.onnx"))
    monkeypatch.setattr(prepared_module, "_MOST_BYTES", path.stat().st_size + 10)
    assert "over 2 GB" in agrees(InferenceSession(path), []).skipped["y"]
    (tmp_path / "m.data").unlink()
    with pytest.raises(Exception, match=r"m\.data"):
        InferenceSession(path, options(log_severity_level=4))


def test_bad_arguments_and_files(proto, tmp_path):
    errors = runtime.capi.onnxruntime_pybind11_state
    with pytest.raises(errors.NoSuchFile):
        InferenceSession(tmp_path / "none.onnx")
    with pytest.raises(RUNTIME_ERRORS, match=r"(?i)protobuf"):
        InferenceSession(proto.SerializeToString()[:500])
    with pytest.raises(TypeError, match="Unable to load from type"):
        InferenceSession({})
    with pytest.raises(TypeError, match="full_precision must be"):
        InferenceSession(proto, full_precision="y")
    with pytest.raises(ValueError, match="the model has no node 'z'"):
        InferenceSession(proto, full_precision=["y", "z"])
    with pytest.raises(ValueError, match="precision must be"):
        InferenceSession(proto, precision="int4")


def test_one_options_object_serves_many_sessions(proto, agrees):
    shared = options(2)
    with ThreadPoolExecutor(4) as pool:
        sessions = list(pool.map(lambda _: agrees(InferenceSession(proto, shared)), range(8)))
    assert runtime.InferenceSession(proto.SerializeToString(), shared).get_inputs()
    again = agrees(InferenceSession(proto, sessions[0].get_session_options()))
    assert again.get_session_options().intra_op_num_threads == 2


@pytest.mark.parametrize(
    "settings",
    [
        {"graph_optimization_level": runtime.GraphOptimizationLevel.ORT_DISABLE_ALL},
        {"execution_mode": runtime.ExecutionMode.ORT_PARALLEL, "inter_op_num_threads": 2},
        {"enable_cpu_mem_arena": False, "enable_mem_pattern": False},
    ],
)
def test_options(proto, agrees, settings):
    session = InferenceSession(proto, options(**settings), providers=["CPUExecutionProvider"])
    agrees(session).set_providers(["CPUExecutionProvider"])  # this loads the model again
    for name, value in settings.items():
        assert getattr(agrees(session).get_session_options(), name) == value


def test_a_profile_shows_whose_operator_ran(proto, agrees, tmp_path):
    chosen = options(enable_profiling=True, profile_file_prefix=str(tmp_path / "profile"))
    path = Path(agrees(InferenceSession(proto, chosen)).end_profiling())
    events = json.loads(path.read_text("utf-8"))
    assert {event["args"]["op_name"] for event in events if event["cat"] == "Node"} == {"Recurrent"}
    assert list(tmp_path.iterdir()) == [path] and chosen.enable_profiling


def test_an_optimised_model_is_saved_whole(proto, agrees, tmp_path):
    for name in ("m.ort", "m.onnx"):
        chosen = options(optimized_model_filepath=str(tmp_path / name), log_severity_level=3)
        assert "load that file" in agrees(InferenceSession(proto, chosen), []).skipped["y"]
    agrees(InferenceSession(tmp_path / "m.onnx"))
    assert "cannot read" in agrees(InferenceSession(tmp_path / "m.ort"), []).skipped["model"]


@pytest.mark.parametrize("external", [False, True])
def test_weights_from_the_options_are_not_ignored(rng, proto, tmp_path, external):
    other, chosen, feeds = weights(rng)["W"], options(), usual_feeds(rng)
    value = runtime.OrtValue.ortvalue_from_numpy(other)
    if external:
        chosen.add_external_initializers(["W"], [value])
    else:
        chosen.add_initializer("W", value)
    path = save_apart(proto, tmp_path / "m.onnx")
    session = InferenceSession(path, chosen)
    assert "sess_options supplies" in session.skipped["y"]
    proto.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(other, "W"))
    assert_same_outputs(run(session, feeds), run(InferenceSession(proto), feeds))


def test_another_provider_keeps_its_nodes(monkeypatch):
    monkeypatch.setattr(runtime, "get_available_providers", lambda: ["CUDAExecutionProvider"])

    def reason(*providers):
        return options_module.reason_to_stay(options(), providers)

    assert reason(("CUDAExecutionProvider", {})) == "CUDAExecutionProvider may run it"
    assert reason("CPUExecutionProvider", "CUDAExecutionProvider") is None
    assert reason("NotInstalledExecutionProvider", "CPUExecutionProvider") is None


def test_io_binding_and_run_async(rng, proto):
    session, feeds = InferenceSession(proto, options(2)), usual_feeds(rng)
    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("h")
    session.run_with_iobinding(binding)
    assert_same_outputs(binding.copy_outputs_to_cpu(), session.run(["h"], feeds))
    done, results = threading.Event(), []
    session.run_async(["h"], feeds, lambda got, *_: (results.extend(got), done.set()), None)
    assert done.wait(30)
    assert_same_outputs(results, session.run(["h"], feeds))


def test_weights_live_exactly_as_long_as_the_runtime_needs_them(rng, proto):
    session, feeds = InferenceSession(proto), usual_feeds(rng)
    expected, kernel = (
        run(session, feeds),
        weakref.ref(session._seqkern_prepared.outcome.kernels[0]),
    )
    native, rewritten = session._sess, session._seqkern_prepared.outcome.model
    del session
    prepared_module._latest.clear()
    gc.collect()
    assert_same_outputs(native.run(["y", "h"], feeds, None), expected)
    del native
    assert kernel() is None
    chosen = options(log_severity_level=4)
    options_module.register_operators(chosen)
    with pytest.raises(RUNTIME_ERRORS, match="belonged to another seqkern session"):
        runtime.InferenceSession(rewritten, chosen)


def wide_model(rng, directions, width=192):
    stored = {name: noise(rng, directions, 4 * width, width) / 16 for name in "WR"}
    direction = "bidirectional" if directions == 2 else "forward"
    nodes = [
        lstm("WR", hidden_size=width, direction=direction),
        node("MatMul", "yM", "m"),
        node("Tanh", "m", "z"),
    ]
    proto = model(nodes, stored | {"M": noise(rng, width, 300) / 16}, [], "zhc")
    proto.graph.input.append(helper.make_tensor_value_info("x", 1, ["steps", "batch", width]))
    return proto


@same_bits
@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize("sequences", [1, 4, 24])
def test_same_bits_on_any_of_the_sessions_thread_counts(rng, directions, sequences):
    proto, feeds = wide_model(rng, directions), {"x": noise(rng, 40, sequences, 192)}
    alone = checked_session(proto, feeds)
    assert alone.replaced == ["y", "m"]
    parallel.take_counts()
    expected = run(alone, feeds)
    assert parallel.take_counts()["teams"] == 0
    for threads in (2, 5):
        assert_all_same(run(InferenceSession(proto, options(threads)), feeds), expected)
        assert parallel.take_counts()["teams"] > 0


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_a_run_starts_no_thread_and_takes_no_gil(rng, tmp_path):
    onnx.save(wide_model(rng, 1), tmp_path / "m.onnx")
    run_code(f"""
        import ctypes, os, threading, time
        import numpy as np, onnxruntime, seqkern as sk, seqkern.onnx
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 2
        sk.set_num_threads(4)
        session = seqkern.onnx.InferenceSession({str(tmp_path / "m.onnx")!r}, options)
        x, before = np.ones((100, 24, 192), "f"), os.listdir("/proc/self/task")
        session.run(None, {{"x": x}})
        assert os.listdir("/proc/self/task") == before

        # The pool fills the bound output while this thread holds the GIL.
        x, z = np.ones((600, 8, 192), "f"), np.zeros((600, 1, 8, 300), "f")
        binding = session.io_binding()
        binding.bind_cpu_input("x", x)
        binding.bind_output("z", "cpu", 0, z.dtype, z.shape, z.ctypes.data)
        sleep_with_gil, last = ctypes.PyDLL(None).usleep, memoryview(z.ravel())
        import sys; sys.setswitchinterval(1000)
        threading.Thread(target=session.run_with_iobinding, args=[binding]).start()
        deadline = time.monotonic() + 60
        while not last[-1] and time.monotonic() < deadline:
            sleep_with_gil(1000)
        assert last[-1]
    """)


@pytest.mark.parametrize("spinning", ["0", "1"])
def test_many_python_threads_share_a_session(rng, spinning):
    chosen = options(3)
    chosen.add_session_config_entry("session.intra_op.allow_spinning", spinning)
    proto = wide_model(rng, 1)
    session, alone = InferenceSession(proto, chosen), InferenceSession(proto, options())
    batches = [{"x": noise(rng, 1 + i % 17, (1, 1, 9)[i % 3], 192)} for i in range(96)]
    with ThreadPoolExecutor(12) as pool:
        for feeds, got in zip(
            batches, pool.map(lambda each: run(session, each), batches), strict=True
        ):
            assert_same_outputs(got, run(alone, feeds))


def test_an_old_onnx_runtime_is_refused_by_name():
    code = "import onnxruntime; onnxruntime.__version__ = '1.18.1'; import seqkern.onnx"
    assert "needs ONNX Runtime 1.19 or later, not 1.18.1" in run_code(code, check=False).stderr
