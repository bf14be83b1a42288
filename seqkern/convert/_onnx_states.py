"""Finds whether a model itself gives a recurrent node a first state other than zeros."""

import numpy as np
import onnx_ir as ir

from seqkern.convert._onnx_constants import Constants
from seqkern.convert._onnx_graph import input_of, operator_of, subgraphs_of

# For operators that only copy entries, the inputs that they copy from.
_COPIED_INPUTS = dict.fromkeys(
    [
        *("Identity", "Cast", "CastLike", "Slice", "Split", "Gather", "Expand", "Tile"),
        *("Reshape", "Squeeze", "Unsqueeze", "Transpose"),
    ],
    slice(1),
) | {"Concat": slice(None), "Where": slice(1, None)}


def nonzero_origin(state: ir.Value | None, role: str, constants: Constants) -> str | None:
    """Describe what the model itself puts into a state, or return None if that is only zeros."""
    waiting, seen = [state], set()
    while waiting:
        if (value := waiting.pop()) is None or value in seen:
            continue
        seen.add(value)
        node = value.producer()
        operator = node and operator_of(node)
        if value in constants.firsts:
            waiting.append(constants.firsts[value])
        elif node is None or operator == "Constant":
            if constants.is_fixed(value) and constants.read(value, role).any():  # type: ignore[union-attr]
                return f"the stored, non-zero {value.name!r}"
        elif operator == "ConstantOfShape":
            if constants.uniform_value(value) != 0:
                return f"the non-zero constant {value.name!r}"
        elif operator == "If":
            waiting += [
                each for graph in subgraphs_of(node) for each in graph.outputs[value.index() :][:1]
            ]
        elif operator == "DequantizeLinear" and (rounded := _before_rounding(node, constants)):
            waiting.append(rounded)
        elif operator in _COPIED_INPUTS:
            waiting += node.inputs[_COPIED_INPUTS[operator]]
        elif not constants.varies(value) and (
            (array := constants.find(value)) is None or array.any()
        ):
            return f"{value.name!r}, which a {operator} node computes from stored values"
    return None


def _before_rounding(dequantise: ir.Node, constants: Constants) -> ir.Value | None:
    """Find the value that a DequantizeLinear restores, if both steps use one zero point.

    Zeros then survive the round trip exactly.
    """
    integers = input_of(dequantise, 0)
    quantise = None if integers is None else integers.producer()
    if quantise is None or operator_of(quantise) not in ("QuantizeLinear", "DynamicQuantizeLinear"):
        return None
    is_dynamic = quantise.op_type == "DynamicQuantizeLinear"
    first = quantise.outputs[-1] if is_dynamic else input_of(quantise, 2)
    points = first, input_of(dequantise, 2)
    arrays = [0 if point is None else constants.find(point) for point in points]
    is_same = points[0] is points[1] or (
        arrays[0] is not None and arrays[1] is not None and np.all(arrays[0] == arrays[1])
    )
    return input_of(quantise, 0) if is_same else None
