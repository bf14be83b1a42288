"""What a session's options mean for the nodes that seqkern could take over."""

import os
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from seqkern import _core
from seqkern.convert._onnx_graph import initializers
from seqkern.onnx import _library
from seqkern.onnx._editing import FIRST_IR_WITH_DEFAULTS, bodies

# The second only forwards requests, and claims no standard node.
_CPU_PROVIDERS = {"CPUExecutionProvider", "AzureExecutionProvider"}
# One options object may serve many sessions, which several threads may be making.
_lock = threading.Lock()
_registered: "weakref.WeakSet[onnxruntime.SessionOptions]" = weakref.WeakSet()


def register_operators(options: onnxruntime.SessionOptions) -> None:
    """Once only: ONNX Runtime refuses options that hold a domain twice."""
    with _lock:
        if options not in _registered:
            options.register_custom_ops_library(_library.__file__)
            _registered.add(options)


def pool_threads(options: onnxruntime.SessionOptions | None) -> int:
    """The size of the session's thread pool, which by default has a thread for each core."""
    if options is not None and options.intra_op_num_threads > 0:
        return int(options.intra_op_num_threads)
    siblings = Path("/sys/devices/system/cpu").glob("cpu*/topology/thread_siblings_list")
    return len({path.read_bytes() for path in siblings}) or os.cpu_count() or 1


def refuse_other_uses(options: onnxruntime.SessionOptions | None, more: Mapping[str, Any]) -> None:
    """Raise the reason why this session needs the model as it is, if there is one."""
    if not _core.HAS_VECTORS:
        raise ValueError("this build of seqkern has no vector kernels, so it would be slower")
    asked = [each if isinstance(each, str) else each[0] for each in more.get("providers") or []]
    # Providers claim nodes in their order, and the CPU's claims all.
    for name in asked[: [*asked, "CPUExecutionProvider"].index("CPUExecutionProvider")]:
        if name not in _CPU_PROVIDERS and name in onnxruntime.get_available_providers():
            raise ValueError(f"{name} may run it")
    if options is None:
        return
    if not asked and getattr(options, "has_providers", bool)():
        raise ValueError("sess_options has providers of its own, which may run it")
    if options.optimized_model_filepath:
        raise ValueError(
            "the model saved to optimized_model_filepath must run without seqkern; "
            "load that file, without the option"
        )


def changeable_initializers(
    model: onnx.ModelProto, options: onnxruntime.SessionOptions | None
) -> dict[str, str]:
    """The initializers that may take another value than the file's, each with the reason."""
    fed = {each.name for each in model.graph.input if model.ir_version >= FIRST_IR_WITH_DEFAULTS}
    reasons = {
        name: f"its weight {name!r} is also a graph input, which any run may override; "
        "remove it from the graph's inputs"
        for name in fed & initializers(model.graph).keys()
    }
    if options is not None:
        graphs = [body for body in bodies(model) if isinstance(body, onnx.GraphProto)]
        names = sorted({name for graph in graphs for name in initializers(graph)} - {""})
        for name in _supplied_by(options, names) if names else []:
            reasons[name] = f"sess_options supplies its weight {name!r}"
    return reasons


def _supplied_by(options: onnxruntime.SessionOptions, names: list[str]) -> list[str]:
    """Options do not show what add_initializer gave them, so try them on a model of empty ones."""
    kind = onnx.TensorProto.FLOAT
    outputs = [onnx.helper.make_tensor_value_info(name, kind, None) for name in names]
    empty = [onnx.helper.make_tensor(name, kind, [0], []) for name in names]
    graph = onnx.helper.make_graph([], "initializers", [], outputs, empty)
    opsets = [onnx.helper.make_opsetid("", 14)]
    probe = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()
    with _lock:
        profiling, options.enable_profiling = options.enable_profiling, False
        try:
            session = onnxruntime.InferenceSession(probe, options, ["CPUExecutionProvider"])
            values = session.run_with_ort_values(names, {})
        except Exception:  # add_external_initializers fails on any model but its own
            return names
        finally:
            options.enable_profiling = profiling
    return [name for name, value in zip(names, values, strict=True) if value.shape() != [0]]
