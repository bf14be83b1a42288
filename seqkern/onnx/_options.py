"""Finds what a session's options mean for the nodes that seqkern could take over.

Options do not show all that they hold, so small models are loaded with them to find out.
"""

import functools
import os
import tempfile
import threading
import weakref
from collections.abc import Hashable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx import helper
from onnxruntime.capi import _pybind_state as native

from seqkern._adapter_api import HAS_VECTORS, NO_VECTORS, Array
from seqkern.convert._onnx_files import bodies_in, external_tensors
from seqkern.onnx import _library

CPU = "CPUExecutionProvider"
# The second only forwards requests, and claims no standard node.
_CPU_PROVIDERS = {CPU, "AzureExecutionProvider"}
_STRICT = "session.strict_shape_type_inference"
# One options object may serve many sessions, which several threads may be making.
_lock = threading.RLock()
_registered: "weakref.WeakSet[onnxruntime.SessionOptions]" = weakref.WeakSet()


def _renew_lock() -> None:
    """Give a forked child a new lock, since it lacks the thread that may hold the old one."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def register_operators(options: onnxruntime.SessionOptions) -> None:
    """Add seqkern's operators to options, once only: ONNX Runtime refuses a domain twice."""
    with _lock:
        if options not in _registered:
            options.register_custom_ops_library(_library.__file__)
            _registered.add(options)


@functools.cache
def _count_cores() -> int:
    """Count the physical cores, or failing that the logical ones."""
    siblings = Path("/sys/devices/system/cpu").glob("cpu*/topology/thread_siblings_list")
    return len({path.read_bytes() for path in siblings}) or os.cpu_count() or 1


def pool_threads(options: onnxruntime.SessionOptions) -> int:
    """Give the size of a session's thread pool, which by default has a thread for each core."""
    if options.intra_op_num_threads > 0:
        return int(options.intra_op_num_threads)
    with suppress(ValueError):  # ONNX Runtime has its own error for that
        if (threads := int(os.environ.get("ORT_INTRA_OP_NUM_THREADS", 0))) > 0:
            return threads
    return _count_cores()


def reason_to_stay(options: onnxruntime.SessionOptions, providers: Sequence[Any]) -> str | None:
    """Say why this session needs its model as it is, if it does."""
    if not HAS_VECTORS:
        return NO_VECTORS
    asked = [each if isinstance(each, str) else each[0] for each in providers]
    # Providers claim nodes in their order, and the CPU's claims all.
    for name in asked[: [*asked, CPU].index(CPU)]:
        if name not in _CPU_PROVIDERS and name in onnxruntime.get_available_providers():
            return f"{name} may run it"
    if not asked and getattr(options, "has_providers", bool)():
        return "sess_options has providers of its own, which may run it"
    if options.optimized_model_filepath:
        return (
            "the model saved to optimized_model_filepath must run without seqkern; "
            "load that file, without the option"
        )
    return None


def load_plainly(
    source: str | bytes, options: onnxruntime.SessionOptions, ready: bool = True
) -> Any:
    """Make one of ONNX Runtime's native sessions, on the CPU, that writes no profile."""
    with _lock:
        profiling, options.enable_profiling = options.enable_profiling, False
        try:
            session = native.InferenceSession(options, source, isinstance(source, str), False)
        finally:
            options.enable_profiling = profiling
    if ready:
        session.initialize_session([CPU], [{}], set())
    return session


def quiet_options(like: onnxruntime.SessionOptions | None = None) -> onnxruntime.SessionOptions:
    """Make options that log nothing and start no thread, and hold the same weights as `like`."""
    options = onnxruntime.SessionOptions()
    if like is not None:
        options = load_plainly(_model_of([], [], []), like, ready=False).session_options
    options.log_severity_level, options.enable_profiling = 4, False
    if _has_global_pool():
        options.use_per_session_threads = False
    else:
        options.intra_op_num_threads = 1
    return options


@functools.cache
def _has_global_pool() -> bool:
    """True if sessions must share a global thread pool, and so cannot have their own threads."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        load_plainly(_model_of([], [], []), options, ready=False)
    except Exception:  # ONNX Runtime's errors have no base class of their own
        return True
    return False


def _model_of(inputs: Any, outputs: Any, initializers: Any) -> bytes:
    """Serialise a model with no nodes."""
    graph = helper.make_graph([], "probe", inputs, outputs, initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    return model.SerializeToString()  # type: ignore[no-any-return]


def _model_giving(tensors: Sequence[onnx.TensorProto], inputs: Any = ()) -> bytes:
    """Serialise a model whose outputs are these stored tensors, and then its inputs."""
    outputs = [helper.make_tensor_value_info(t.name, t.data_type, None) for t in tensors]
    return _model_of(inputs, [*outputs, *inputs], tensors)


def evaluate_node(node: ir.Node, inputs: Sequence[Array | None]) -> list[Array]:
    """Run one standard node on arrays, as ONNX Runtime will: ONNX's own evaluator may differ."""
    proto = ir.serde.serialize_node(node)
    named = {name: array for name, array in zip(proto.input, inputs, strict=False) if name}
    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in named.items()]  # type: ignore[arg-type]
    wanted = list(filter(None, proto.output))
    outputs = list(map(helper.make_empty_tensor_value_info, wanted))
    graph = helper.make_graph([proto], "one node", [], outputs, tensors)
    opsets = [helper.make_opsetid("", node.version or 0)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    options = quiet_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False
    return [
        a.copy() for a in load_plainly(model.SerializeToString(), options).run(wanted, {}, None)
    ]


def read_feeds(model: onnx.ModelProto, feeds: dict[str, Any]) -> dict[str, Array]:
    """Check feeds as ONNX Runtime does, without running the model, and copy them as arrays."""
    graph = model.graph
    stored = {t.name for t in (*graph.initializer, *(s.values for s in graph.sparse_initializer))}
    if missing := [v.name for v in graph.input if v.name not in stored and v.name not in feeds]:
        raise ValueError(f"Required inputs ({missing}) are missing from input feed ({[*feeds]}).")
    fed = [value for value in graph.input if value.name in feeds]
    if others := [value.name for value in fed if not value.type.HasField("tensor_type")]:
        raise ValueError(f"the model's input {others[0]!r} is not a tensor")
    if not (names := [value.name for value in fed]):
        raise ValueError(f"feeds must hold some of the model's inputs, not {[*feeds]}")
    # ONNX Runtime misreads another byte order, and takes numbers only inside lists.
    given = dict(feeds)
    for value in fed:
        if isinstance(own := feeds[value.name], np.ndarray):
            given[value.name] = own.astype(own.dtype.newbyteorder("="))
        elif np.isscalar(own):
            dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            given[value.name] = np.asarray(own).astype(dtype, casting="same_kind")
    arrays = load_plainly(_model_of(fed, fed, []), quiet_options()).run(names, given, None)
    return {name: array.copy() for name, array in zip(names, arrays, strict=True)}


def describe_tensors(tensors: Sequence[Any]) -> list[Any]:
    """Copy what get_outputs() says of tensors, so that their own session need not stay alive."""
    values = [
        helper.make_tensor_value_info(each.name, element_type(each), each.shape) for each in tensors
    ]
    return list(
        load_plainly(_model_of(values, values, []), quiet_options(), ready=False).outputs_meta
    )


def element_type(tensor: Any) -> int:
    """Give the TensorProto.DataType of a tensor that get_inputs() or get_outputs() describes."""
    return int(onnx.TensorProto.DataType.Value(tensor.type[len("tensor(") : -1].upper()))


class Effects(NamedTuple):
    """What options change in one model."""

    supplied: frozenset[str] = frozenset()  # the initializers that add_initializer gives
    inference: Hashable = None  # what changes the shapes that ONNX Runtime reports, or refuses
    supplies_files: bool = False  # whether external data comes from anywhere but beside the model


class Probe:
    """Finds the effects of options on one model."""

    def __init__(self, model: onnx.ModelProto) -> None:
        graphs = [body for body in bodies_in(model) if isinstance(body, onnx.GraphProto)]
        names = {tensor.name for graph in graphs for tensor in graph.initializer}
        names |= {tensor.values.name for graph in graphs for tensor in graph.sparse_initializer}
        nodes = (node for graph in graphs for node in graph.node)
        names.update(name for node in nodes if node.op_type == "Constant" for name in node.output)
        self._names = sorted(names - {""})
        empty = [helper.make_tensor(name, onnx.TensorProto.FLOAT, [0], []) for name in self._names]
        self._empty = _model_giving(empty, [v for v in model.graph.input if v.name not in names])
        self._has_files = bool(external_tensors(model))

    def effects_of(self, options: onnxruntime.SessionOptions) -> Effects:
        """Load a stand-in whose weights are empty. Any that comes back filled was supplied."""
        try:
            quiet = quiet_options(options)
            # The lowest level that applies the overrides of free dimensions.
            quiet.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
            quiet.enable_cpu_mem_arena = quiet.enable_mem_pattern = False
            session = load_plainly(self._empty, quiet)
            values = session.run(self._names, {}, None) if self._names else []
            if self._has_files:
                _load_own_external_data(quiet)
        except Exception:  # external weights from the options fit no model but their own
            return Effects(supplies_files=True)
        is_strict = False
        with suppress(RuntimeError):  # it is not set
            is_strict = options.get_session_config_entry(_STRICT) == "1"
        return Effects(
            frozenset(n for n, value in zip(self._names, values, strict=True) if value.size),
            (
                repr([v.shape for v in session.inputs_meta]),
                options.graph_optimization_level,
                is_strict,
            ),
        )


def _load_own_external_data(options: onnxruntime.SessionOptions) -> None:
    """Raise unless these options read external data from beside a model."""
    with tempfile.TemporaryDirectory() as folder:
        location = os.path.basename(folder)  # a name that no other folder has
        tensor = onnx.numpy_helper.from_array(np.zeros(1, np.float32), location)
        Path(folder, location).write_bytes(tensor.raw_data)
        onnx.external_data_helper.set_external_data(tensor, location)
        tensor.ClearField("raw_data")
        (path := Path(folder, "probe.onnx")).write_bytes(_model_giving([tensor]))
        load_plainly(str(path), options)
