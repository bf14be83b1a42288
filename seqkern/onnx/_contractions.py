"""Reads a product with a stored operand, however it is spelled, as layers side by side."""

import math
import re
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from seqkern._adapter_api import Array
from seqkern.convert._onnx_constants import Constants
from seqkern.convert._onnx_graph import attributes_of, input_of
from seqkern.onnx._editing import rank_of, size_of

# Stands for the leading axes of an operand whose rank is not known.
_ANY = "."
# Labels for up to 64 unnamed axes, which cannot clash with an Einsum's letters.
_SPARE_LABELS = [chr(code) for code in range(0x100, 0x140)]


class Contraction(NamedTuple):
    """A product of `x` and stored weights, as dense layers side by side.

    `x` is transposed by `x_order`. The layers then turn its last axes from the shape `inner` into
    `outer`, and the result is transposed by `y_order`.
    """

    x: ir.Value
    stored: ir.Value
    weight: Array  # (groups, out, in)
    inner: tuple[int, ...]
    outer: tuple[int, ...]
    rank: int = -1  # that x must have, or -1 for any
    x_order: tuple[int, ...] | None = None
    y_order: tuple[int, ...] | None = None
    spread: tuple[int, ...] | None = None  # what x's last axes may have to be broadcast to


def _operands(node: ir.Node, constants: Constants) -> tuple[ir.Value, ir.Value, Array, int] | None:
    """Find the input that varies, and the stored float32 one with its array and position."""
    for position in (1, 0):
        x, stored = input_of(node, 1 - position), input_of(node, position)
        # ONNX Runtime computes a product of constants once, as it loads the model.
        if x and stored and constants.varies(x) and (array := constants.find(stored)) is not None:
            is_usable = array.dtype == np.float32 and array.size and array.ndim
            return (x, stored, array, position) if is_usable else None
    return None


def read_matmul(node: ir.Node, constants: Constants) -> Contraction | None:
    """Read a MatMul, a Gemm without its C, or ONNX Runtime's own FusedMatMul or FusedGemm."""
    attributes = attributes_of(node)
    if (operands := _operands(node, constants)) is None:
        return None
    x, stored, array, position = operands
    is_gemm, flips = "Gemm" in node.op_type, [attributes.get(f"trans{side}") for side in "AB"]
    if attributes.get("transBatchA") or attributes.get("transBatchB") or flips[1 - position]:
        return None
    if is_gemm and (array.ndim != 2 or position == 0):
        return None
    array = array.swapaxes(-1, -2) if flips[position] and array.ndim > 1 else array
    array = array * np.float32(attributes["alpha"]) if "alpha" in attributes else array
    if position == 1 and array.ndim == 2:
        # Before opset 29, a Gemm takes only a matrix.
        rank = 2 if is_gemm and (node.domain or (node.version or 0) < 29) else -1
        return Contraction(x, stored, array.T[None], array.shape[:1], array.shape[1:], rank)
    if not (rank := rank_of(x) or 0):
        return None
    ranks = (rank, array.ndim) if position else (array.ndim, rank)
    batch = "".join(_SPARE_LABELS[: max(0, max(ranks) - 2)])
    left, right = (
        "k" if count == 1 else batch[len(batch) + 2 - count :] + own
        for count, own in zip(ranks, ("mk", "kn"), strict=True)
    )
    result = batch + "m" * (ranks[0] > 1) + "n" * (ranks[1] > 1)
    labels = (left, right) if position else (right, left)
    return _contract(x, stored, array, *labels, result, exact="k")


def read_einsum(node: ir.Node, constants: Constants) -> Contraction | None:
    """Read an Einsum of one stored operand and one that varies."""
    equation = attributes_of(node).get("equation", "").replace(" ", "").replace("...", _ANY)
    parts = re.fullmatch(r"([a-zA-Z.]*),([a-zA-Z.]*)(?:->([a-zA-Z.]*))?", equation)
    if not parts or len(node.inputs) != 2 or (operands := _operands(node, constants)) is None:
        return None
    x, stored, array, position = operands
    own, other, result = parts[2 - position], parts[1 + position], parts[3]
    if result is None:
        once = sorted(label for label in own + other if (own + other).count(label) == 1)
        result = _ANY * (_ANY in own) + "".join(once).replace(_ANY, "")
    if _ANY in own and (rank := rank_of(x)) is not None:
        spare = "".join(_SPARE_LABELS[: max(0, rank + 1 - len(own))])
        own, result = own.replace(_ANY, spare), result.replace(_ANY, spare)
    if _ANY in other or len(other) != array.ndim:
        return None
    return _contract(x, stored, array, own, other, result, exact="")


def _contract(
    x: ir.Value, stored: ir.Value, array: Array, own: str, other: str, result: str, exact: str
) -> Contraction | None:
    """Arrange a labelled product as dense layers, or give None if it has no such form.

    `own`, `other` and `result` label the axes of x, the array and the result. An axis of size 1 in
    x is broadcast to the array's, unless its label is in `exact`.
    """
    if any(len(set(labels)) < len(labels) for labels in (own, other, result)):
        return None
    if not set(own) - set(other) <= set(result) <= set(own + other):
        return None
    has_rank = _ANY not in own
    if has_rank and rank_of(x) not in (None, len(own)):
        return None
    sizes = dict(zip(other, array.shape, strict=True))
    known = {label: size_of(x, axis) for axis, label in enumerate(own)} if has_rank else {}
    # An axis of size 1 in the array is broadcast to x's, as if the array lacked it.
    for label in [each for each in other if sizes[each] == 1 and each in own and each not in exact]:
        if label in result:
            array, other = array.squeeze(other.index(label)), other.replace(label, "")
        elif known.get(label) != 1:
            return None
    rows = [label for label in own if label not in other]
    groups = [label for label in own if label in other and label in result]
    summed = [label for label in own if label in other and label not in result]
    made = [label for label in result if label not in own]
    if not summed or set(other) - set(own + result):
        return None
    x_labels, y_labels = rows + groups + summed, rows + groups + made
    x_order = tuple(map(own.index, x_labels)) if x_labels != list(own) else None
    y_order = tuple(map(y_labels.index, result)) if y_labels != list(result) else None
    if not has_rank and (x_order or y_order or own[0] != _ANY):
        return None
    inner, outer = (tuple(sizes[label] for label in groups + last) for last in (summed, made))
    weight = array.transpose([other.index(label) for label in groups + made + summed])
    weight = weight.reshape(math.prod(inner[: len(groups)]), -1, math.prod(inner[len(groups) :]))
    spread = tuple(
        1 if label in exact or known.get(label) == sizes[label] else sizes[label]
        for label in groups + summed
    )
    rank = len(own) if has_rank else -1
    return Contraction(
        x, stored, weight, inner, outer, rank, x_order, y_order, spread if max(spread) > 1 else None
    )
