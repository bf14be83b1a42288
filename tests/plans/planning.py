"""Plans a model without the check against ONNX Runtime, which would hide a wrong plan."""

import numpy as np

from onnx_models import helper, onnx, runtime
from support import assert_close, optional

streaming = optional("seqkern.onnx._streaming")
planner = optional("seqkern.onnx._plan.planner")
read_graph = optional("seqkern.convert._onnx_graph").read_graph
StreamingModel = streaming.StreamingModel


def plan_of(model, feeds, states=None):
    content = model if isinstance(model, bytes) else model.SerializeToString()
    graph = read_graph(onnx.load_from_string(content))
    return planner.Plan(planner.walk_frame(graph, feeds, states or {}, streaming.LIMITS))


def run_planned(model, feeds, streams=1):
    """One frame's outputs, once that many streams with the same feeds gave the same bits."""
    plan = plan_of(model, feeds)
    runner, results = plan.bind("full"), []
    for count in {1, streams}:
        rows = {name: np.repeat(feeds[name][None], count, 0) for name in plan.frame.inputs}
        outputs = runner.step_streams(rows, np.zeros((count, 0), "f"), np.arange(count))
        results += [[each[row, ...] for each in outputs.values()] for row in range(count)]
    for other in results[1:]:
        for ours, theirs in zip(results[0], other, strict=True):
            np.testing.assert_array_equal(ours, theirs)
    return results[0]


def plain_session(model):
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    content = model if isinstance(model, bytes) else model.SerializeToString()
    return runtime.InferenceSession(content, options)


def assert_agree(got, expected, tolerance=2e-5):
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert_close(ours.astype(float), theirs.astype(float), tolerance)


def parsed(text, opset=17, **stored):
    """A model from the text of its graph, and its stored arrays."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> {text}')
    tensors = (onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in stored.items())
    model.graph.initializer.extend(tensors)
    return model


def model_of(nodes, feeds, outputs, stored, opset=17):
    kind_of = helper.np_dtype_to_tensor_dtype
    inputs = [helper.make_tensor_value_info(n, kind_of(a.dtype), a.shape) for n, a in feeds.items()]
    tensors = [onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in stored.items()]
    results = list(map(helper.make_empty_tensor_value_info, outputs))
    graph = helper.make_graph(nodes, "g", inputs, results, tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
