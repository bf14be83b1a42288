"""Each use runs on ONNX Runtime's class and on seqkern's, and must show the program the same."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

from onnx_models import helper, onnx, runtime
from support import assert_close, optional, run_code, same_bits

from .sessions import InferenceSession, fixed_noise, options, shaped_model

make_node = helper.make_node
X = {"x": fixed_noise(5, 2, 16)}
CPU = "CPUExecutionProvider"


def gru_model(steps="T", batch="B", sign=1):
    return shaped_model(
        [make_node("GRU", ["x", "W", "R"], ["y"], hidden_size=32)],
        {"x": [steps, batch, 16]},
        {"y": [steps, 1, batch, 32]},
        W=sign * fixed_noise(1, 96, 16),
        R=fixed_noise(1, 96, 32),
    )


def saved(folder, external=False):
    path = str(folder / "m.onnx")
    os.chdir(folder)  # onnx refuses to save if the current folder has a file of that name
    (folder / "w.bin").unlink(missing_ok=True)
    model = onnx.load_from_string(gru_model())
    onnx.save(model, path, save_as_external_data=external, location="w.bin")
    return path


def negated(folder):
    return (-np.fromfile(folder / "w.bin", "f")).tobytes()


def described(values):
    return [(each.name, each.type, each.shape) for each in values]


def positional_arguments(kind, folder):
    session = kind(gru_model(), None, [CPU], [{}], disabled_optimizers=["ConstantFolding"])
    return session.run(None, X), session.get_providers(), session.get_provider_options()


def keyword_arguments(kind, folder):
    return kind(path_or_bytes=gru_model(), sess_options=None, providers=[(CPU, {})]).run(["y"], X)


def attributes_that_packages_read(kind, folder):
    sessions = kind(Path(saved(folder))), kind(gru_model())
    sessions[0].set_providers([CPU])
    return [(s._model_path, s._model_bytes, s._sess_options_initial) for s in sessions]


def shapes_after_an_override(kind, folder):
    plain, chosen = kind(gru_model(), options()), options()
    chosen.add_free_dimension_override_by_name("T", 5)
    fixed = kind(gru_model(), chosen)
    return [described([*each.get_inputs(), *each.get_outputs()]) for each in (plain, fixed)]


def shapes_after_an_override_by_denotation(kind, folder):
    model, chosen = onnx.load_from_string(gru_model()), options()
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_TIME"
    chosen.add_free_dimension_override_by_denotation("DATA_TIME", 5)
    session = kind(model.SerializeToString(), chosen)
    return described([*session.get_inputs(), *session.get_outputs()])


def shapes_that_an_exporter_named(kind, folder):
    return described(kind(gru_model("unk__6", "unk__7")).get_outputs())


def a_stale_declared_length(kind, folder):
    nodes = [
        make_node("GRU", ["x", "w", "r"], ["y"], hidden_size=8),
        make_node("Shape", ["y"], ["steps"], end=1),
        make_node("Cast", ["steps"], ["count"], to=1),
        make_node("Div", ["y", "count"], ["share"]),
    ]
    stored = {"w": fixed_noise(1, 24, 4), "r": fixed_noise(1, 24, 8)}
    model = shaped_model(nodes, {"x": [20, 1, 4]}, {"y": [10, 1, 1, 8], "share": None}, **stored)
    return kind(model, options(log_severity_level=3)).run(None, {"x": fixed_noise(20, 1, 4)})


def bound_over(session, x, name):
    binding, value = session.io_binding(), runtime.OrtValue.ortvalue_from_numpy(x.copy())
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output(name, value)
    session.run_with_iobinding(binding)
    return value.numpy().copy()


def one_buffer_as_a_products_input_and_output(kind, folder):
    nodes = [make_node("MatMul", ["x", "w"], ["t"]), make_node("Tanh", ["t"], ["y"])]
    shape = [1, 3, 128]
    model = shaped_model(nodes, {"x": shape}, {"y": shape}, w=fixed_noise(128, 128))
    return bound_over(kind(model), fixed_noise(*shape), "y")


def one_buffer_as_the_first_and_last_state(kind, folder):
    node = make_node("GRU", ["steps", "W", "R", "", "", "x"], ["", "h"], hidden_size=32)
    stored = {"W": fixed_noise(1, 96, 16), "R": fixed_noise(1, 96, 32), "steps": X["x"]}
    model = shaped_model([node], {"x": [1, 2, 32]}, {"h": [1, 2, 32]}, **stored)
    return bound_over(kind(model), fixed_noise(1, 2, 32), "h")


def weights_in_memory(kind, folder):
    path, chosen = saved(folder, external=True), options()
    before, other = kind(path, chosen).run(None, X), negated(folder)
    chosen.add_external_initializers_from_files_in_memory(["w.bin"], [other], [len(other)])
    return before, kind(path, chosen).run(None, X)


def weights_in_another_folder(kind, folder):
    path, chosen = saved(folder, external=True), options()
    (tuned := folder / "tuned").mkdir(exist_ok=True)
    (tuned / "w.bin").write_bytes(negated(folder))
    os.chdir(tuned)  # where ONNX Runtime also looks for a model that has no path
    key = "session.model_external_initializers_file_folder_path"
    chosen.add_session_config_entry(key, str(tuned))
    return kind(path, chosen).run(None, X)


def a_weight_added_to_the_options_later(kind, folder):
    chosen, other = options(), runtime.OrtValue.ortvalue_from_numpy(-fixed_noise(1, 96, 16))
    before = kind(gru_model(), chosen).run(None, X)
    chosen.add_initializer("W", other)
    return before, kind(gru_model(), chosen).run(None, X)


def a_constant_node_overridden_by_the_options(kind, folder):
    value = onnx.numpy_helper.from_array(fixed_noise(1, 96, 16))
    nodes = [
        make_node("Constant", [], ["W"], value=value),
        make_node("GRU", ["x", "W", "R"], ["y"], hidden_size=32),
    ]
    model = shaped_model(nodes, {"x": [5, 2, 16]}, {"y": None}, R=fixed_noise(1, 96, 32))
    chosen, other = options(), runtime.OrtValue.ortvalue_from_numpy(-fixed_noise(1, 96, 16))
    chosen.add_initializer("W", other)
    return kind(model, chosen).run(None, X)


def files_that_change_but_keep_their_size_and_time(kind, folder):
    path, results = saved(folder, external=True), []
    for _ in range(2):
        results.append(kind(path).run(None, X))
        stat = os.stat(folder / "w.bin")
        (folder / "w.bin").write_bytes(negated(folder))
        os.utime(folder / "w.bin", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    for sign in (1, -1):
        Path(path).write_bytes(gru_model(sign=sign))
        results.append(kind(path).run(None, X))
    return results


def a_stream_after_a_bad_sample(kind, folder):
    results = []
    for operator, gates in ("LSTM", 4), ("GRU", 3):
        node = make_node(operator, ["x", "W", "R", "B"], ["y"], hidden_size=32)
        stored = {"W": fixed_noise(1, 32 * gates, 16), "R": fixed_noise(1, 32 * gates, 32) / 3}
        stored["B"] = fixed_noise(1, 64 * gates)
        session = kind(shaped_model([node], {"x": ["T", 1, 16]}, {"y": None}, **stored))
        for bad in (np.nan, np.inf, -np.inf):
            x = fixed_noise(200, 1, 16)
            x[3, 0, 5] = bad
            (y,) = session.run(None, {"x": x})
            results += [bool(np.isfinite(y).all()), y[-1]]
    return results


def errors(kind, folder):
    quiet, found = options(log_severity_level=4), []
    for wrong in (
        lambda: kind(folder / "gone.onnx", quiet),
        lambda: kind(gru_model()[:99], quiet),
        lambda: kind(None),
        lambda: kind(gru_model(), ["CPUExecutionProvider"]),
        lambda: kind(gru_model(), quiet).run(None, {}),
        lambda: kind(gru_model(), quiet).run(["z"], X),
        lambda: kind(gru_model(), quiet).run(None, {"x": X["x"][0]}),
    ):
        with pytest.raises(Exception) as caught:
            wrong()
        found.append(caught.type)
    return found


def assert_alike(ours, theirs):
    if isinstance(theirs, np.ndarray):
        assert_close(ours, theirs, 1e-4)
    elif isinstance(theirs, list | tuple):
        for each in zip(ours, theirs, strict=True):
            assert_alike(*each)
    else:
        assert ours == theirs


@pytest.mark.parametrize(
    "use",
    [
        positional_arguments,
        keyword_arguments,
        attributes_that_packages_read,
        shapes_after_an_override,
        shapes_after_an_override_by_denotation,
        shapes_that_an_exporter_named,
        a_stale_declared_length,
        one_buffer_as_a_products_input_and_output,
        one_buffer_as_the_first_and_last_state,
        weights_in_memory,
        weights_in_another_folder,
        a_weight_added_to_the_options_later,
        a_constant_node_overridden_by_the_options,
        files_that_change_but_keep_their_size_and_time,
        a_stream_after_a_bad_sample,
        errors,
    ],
)
def test_a_use(use, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if use is weights_in_memory and not hasattr(
        runtime.SessionOptions, "add_external_initializers_from_files_in_memory"
    ):
        pytest.skip("this ONNX Runtime takes no files in memory")
    made = []

    def ours(*arguments, **keywords):
        made.append(InferenceSession(*arguments, **keywords))
        return made[-1]

    assert_alike(use(ours, tmp_path), use(runtime.InferenceSession, tmp_path))
    assert all(each.replaced or "sess_options supplies" in each.skipped["y"] for each in made)


def test_a_wrapper_in_place_of_onnx_runtimes_class(monkeypatch):
    monkeypatch.setattr(runtime, "InferenceSession", lambda *a, **k: InferenceSession(*a, **k))
    assert runtime.InferenceSession(gru_model(), options()).replaced == ["y"]


def test_the_environments_thread_count(monkeypatch):
    pool_threads = optional("seqkern.onnx._options").pool_threads
    monkeypatch.setenv("ORT_INTRA_OP_NUM_THREADS", "7")
    assert (pool_threads(options(0)), pool_threads(options(3))) == (7, 3)


def test_sessions_of_the_same_bytes_share_their_weights(tmp_path):
    def kernel(source, **keywords):
        return InferenceSession(source, **keywords)._seqkern_prepared.outcome.kernels[0]

    first = kernel(saved(tmp_path))
    assert kernel(gru_model()) is first
    assert kernel(gru_model(), precision="int8") is not first
    assert kernel(gru_model(sign=-1)) is not first
    for position in range(999, 1003):
        (changed := bytearray(gru_model()))[position] ^= 1
        twin = kernel(bytes(changed))
        assert twin is not first and kernel(gru_model()) is first and kernel(bytes(changed)) is twin


def test_nodes_that_stay_in_float32():
    nodes = [make_node("MatMul", ["x", "w"], [name], name) for name in "yz"]
    model = shaped_model(nodes, {"x": [2, 256]}, {"y": None, "z": None}, w=fixed_noise(256, 256))
    feeds = {"x": fixed_noise(2, 256)}
    exact, _ = runtime.InferenceSession(model).run(None, feeds)
    y, z = InferenceSession(model, precision="int8", full_precision=["y"]).run(None, feeds)
    assert np.abs(y - exact).max() < 1e-5 and 1e-4 < np.abs(z - exact).max() < 0.2


@same_bits
@pytest.mark.skipif(sys.platform != "linux", reason="uses glibc's fesetround")
def test_onnx_runtimes_threads_take_the_callers_rounding_mode():
    run_code("""
        import ctypes, platform
        from onnx_models import helper
        from onnx_session.sessions import InferenceSession, fixed_noise, options, shaped_model
        from support import assert_same, team_of
        node = helper.make_node("GRU", ["x", "W", "R"], ["y"], hidden_size=64)
        stored = dict.fromkeys("WR", fixed_noise(1, 192, 64))
        model = shaped_model([node], {"x": ["T", "N", 64]}, {"y": None}, **stored)
        alone, shared = (InferenceSession(model, options(threads)) for threads in (1, 2))
        feeds = {"x": fixed_noise(50, 600, 64)}
        (usual,) = shared.run(None, feeds)  # the pool starts under the usual mode
        toward_zero = 0xC00 if platform.machine() == "x86_64" else 0xC00000
        assert ctypes.CDLL("libm.so.6").fesetround(toward_zero) == 0
        (expected,) = alone.run(None, feeds)
        assert (expected != usual).any()
        with team_of(2):
            for _ in range(10):
                assert_same(shared.run(None, feeds)[0], expected)
    """)
