"""Runs one model in seqkern's session and in ONNX Runtime's."""

import numpy as np

from onnx_models import LENGTHS, E, helper, onnx, runtime
from support import assert_close, optional

InferenceSession = optional("seqkern.onnx").InferenceSession
InvalidArgument = runtime.capi.onnxruntime_pybind11_state.InvalidArgument


def options(threads=1, **settings):
    chosen = runtime.SessionOptions()
    for name, value in {"intra_op_num_threads": threads, **settings}.items():
        setattr(chosen, name, value)
    return chosen


def noise(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def usual_feeds(rng):
    return {"x": noise(rng, max(LENGTHS), len(LENGTHS), E), "lengths": np.int32(LENGTHS)}


def run(session, feeds):
    return session.run(None, {each.name: feeds[each.name] for each in session.get_inputs()})


def assert_same_outputs(got, expected, tolerance=None):
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert_close(ours, theirs, tolerance)


def checked_session(proto, feeds, tolerance=None, threads=1, **keywords):
    """seqkern's session, once it has given what ONNX Runtime gives."""
    session = InferenceSession(proto, options(threads), **keywords)
    plain = runtime.InferenceSession(proto.SerializeToString(), options(log_severity_level=3))
    assert_same_outputs(run(session, feeds), run(plain, feeds), tolerance)
    return session


def fixed_noise(*shape):
    """The same numbers whenever the shape is the same."""
    return 0.3 * noise(np.random.default_rng(shape), *shape)


def shaped_model(nodes, inputs, outputs, opset=17, **stored):
    """A model's bytes. Inputs and outputs map names to shapes."""

    def values(shapes):
        return [
            helper.make_tensor_value_info(k, onnx.TensorProto.FLOAT, v) for k, v in shapes.items()
        ]

    tensors = [onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in stored.items()]
    graph = helper.make_graph(nodes, "g", values(inputs), values(outputs), tensors)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
