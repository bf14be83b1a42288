"""ONNX's own node tests, for every operator that is planned."""

import functools
import re
import warnings

import numpy as np
import pytest

from onnx_models import RUNTIME_ERRORS, onnx
from plans.planning import assert_agree, parsed, plain_session, run_planned
from support import optional

walk = optional("seqkern.onnx._plan.walk")
bodies_in = optional("seqkern.convert._onnx_files").bodies_in
PLANNED = {*walk.OPERATORS, *walk.MOVES, "If", "Loop", "Scan"}
# What a plan may refuse among an operator's tests.
REFUSALS = {
    "BatchNormalization": "training mode",
    "Dropout": "it is random",
    "GlobalLpPool": "norm of order",
    "MaxPool": "of a MaxPool is not planned",
    "Mod": "with the divisor's sign",
    "Pow": "powers of integers",
    "Resize": "only nearest and plain linear",
    "Scan": "before opset 9",
    **dict.fromkeys(["ScatterElements", "ScatterND"], "its reduction is"),
    **dict.fromkeys(["Max", "Min", "ReduceMax", "ReduceMin"], "int8|int16|ONNXRuntimeError"),
    **dict.fromkeys(["Add", "Sub", "Mul", "Div", "Clip"], "int8|int16"),
}
# ONNX Runtime evaluates some nodes, and may be older than a test.
TOO_NEW = "model_load_utils|NOT_IMPLEMENTED"
# Tests that only spell an operator out, and those for which ONNX 1.17 has a wrong answer.
LEFT_OUT = "expanded"
if onnx.__version__.startswith("1.17."):
    LEFT_OUT += "|averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
# Their node tests take other types, or only the newest opsets, or do not exist.
OWN_CASES = {
    "SplitToSequence SequenceAt SequenceErase SequenceInsert SequenceLength ConcatFromSequence": """
        parts = SplitToSequence <axis = 1> (x, two)  n = SequenceLength (parts)
        first = SequenceAt (parts, zero)  rest = SequenceErase (parts, zero)  last = Sub (n, one)
        twice = Add (first, first)  again = SequenceInsert (rest, twice, last)
        y = ConcatFromSequence <axis = -1> (again)""",
    "SequenceEmpty SequenceConstruct": """
        none = SequenceEmpty ()  just = SequenceInsert (none, x)  it = SequenceAt (just, zero)
        both = SequenceConstruct (it, x)  y = ConcatFromSequence <axis = 1, new_axis = 1> (both)""",
    "ScatterND": """
        r = Reshape (rows, column)  u = Transpose (x)  v = Concat <axis = 1> (u, u)
        y = ScatterND <reduction = "add"> (x, r, v)""",
    "ReduceSum": """
        null = Sub (x, x)  is_high = Greater (x, null)  ones = Cast <to = 7> (is_high)
        count = ReduceSum (ones)  y = Cast <to = 1> (count)""",
    "CumSum": "y = CumSum <reverse = 1, exclusive = 1> (x, one)",
    "GlobalLpPool LpNormalization": """
        n = LpNormalization <axis = 0> (x)  a = Constant <value_ints = [0]> ()
        u = Unsqueeze (n, a)  y = GlobalLpPool (u)""",
    "GatherND": "y = GatherND (x, pairs)",
    "ScatterElements": "u = Gather <axis = 1> (x, some)  y = ScatterElements (x, rows, u)",
    "com.microsoft.Gelu": "y = com.microsoft.Gelu (x)",
    "com.microsoft.FusedMatMul": "y = com.microsoft.FusedMatMul <alpha = 0.5, transB = 1> (x, x)",
    "Cast CastLike": """
        nine = Constant <value_float = 9.0> ()  large = Mul (x, nine)  i = CastLike (large, two)
        half = Div (i, two)  odd = Mod (i, two)  is_odd = Cast <to = 9> (odd)  j = Cast <to = 6> (i)
        k = Cast <to = 7> (j)  chosen = Where (is_odd, half, k)  y = Cast <to = 1> (chosen)""",
}


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def operators_in(model):
    return {node.op_type for body in bodies_in(model) for node in body.node} - {"Constant"}


@functools.cache
def cases_by_operator():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = optional("onnx.backend.test.case.node").collect_testcases(None)
    found = {}
    for case in cases:
        inputs, outputs = (list(map(as_array, each)) for each in case.data_sets[0])
        if operators_in(case.model) == {"Einsum"}:  # its tests are in float64
            inputs, outputs = ([a.astype("f") for a in each] for each in (inputs, outputs))
        arrays = [a for a in inputs + outputs if isinstance(a, np.ndarray)]
        is_plain = all(a.dtype == np.float32 or a.dtype.kind in "bi" for a in arrays)
        is_plain &= not any(a.dtype.names for a in arrays)  # as ONNX 1.17 holds int4
        if is_plain and len(arrays) == len(inputs + outputs) and not re.search(LEFT_OUT, case.name):
            for name in operators_in(case.model) if operators_in(case.model) <= PLANNED else ():
                found.setdefault(name, []).append((case.model, inputs, outputs))
    return found


def with_stored_inputs(model, inputs, kept):
    """A copy in which all but the first `kept` inputs are stored, and its feeds."""
    (copy := onnx.ModelProto()).CopyFrom(model)
    feeds = dict(zip([value.name for value in model.graph.input], inputs, strict=False))
    for name in list(feeds)[kept:]:
        copy.graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(name), name))
    return copy, feeds


def check_case(model, feeds, outputs):
    """Whether it was planned. Where ONNX's answer differs, ONNX Runtime's counts."""
    try:
        got = run_planned(model, feeds, streams=9)
    except ValueError as error:
        reasons = [TOO_NEW, *filter(None, map(REFUSALS.get, operators_in(model)))]
        reasons += ["the data, and not only its shape"] * (len(feeds) > 1)  # a weight is fed
        assert re.search("|".join(reasons), str(error)), error
        return False
    try:
        assert_agree(got, outputs, 1e-4)
    except AssertionError as difference:
        try:
            assert_agree(got, plain_session(model).run(None, feeds))
        except RUNTIME_ERRORS:
            raise difference from None
    return True


@pytest.mark.parametrize("operator", sorted(PLANNED))
def test_onnxs_node_tests(operator):
    if "." not in operator and not onnx.defs.has(operator):
        pytest.skip("this version of ONNX lacks it")
    passed = [
        check_case(*with_stored_inputs(model, inputs, kept), outputs)
        for model, inputs, outputs in cases_by_operator().get(operator, [])
        for kept in {1, len(inputs)}
    ]
    assert any(passed) or any(operator in names.split() for names in OWN_CASES)


@pytest.mark.parametrize("body", OWN_CASES.values(), ids=OWN_CASES)
def test_operators_that_those_tests_miss(rng, body):
    stored = {"zero": 0, "one": 1, "two": 2, "pairs": [[2, 5], [0, -1]], "some": [4, 1]}
    stored |= {"rows": [[2, 0], [1, 2], [0, 1]], "column": [-1, 1]}
    model = parsed(f"g (float[3, 6] x) => (float[] y) {{ {body} }}", **stored)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    model.graph.output[0].type.tensor_type.ClearField("shape")
    feeds = {"x": rng.standard_normal((3, 6), np.float32)}
    assert_agree(run_planned(model, feeds), plain_session(model).run(None, feeds))
