"""Converts ONNX's GRU and LSTM nodes, whose weights have a leading axis of directions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from seqkern._adapter_api import Activation, Array, Precision, read_flag
from seqkern.convert._onnx_constants import Constants
from seqkern.convert._onnx_graph import attributes_of, input_of, operator_of
from seqkern.convert._onnx_states import nonzero_origin
from seqkern.convert._shared import (
    check_shape,
    identify_cell,
    listing,
    make_stack,
    read_batch_first,
    reorder_blocks,
)
from seqkern.recurrent import GRU, LSTM, GRUStack, LSTMStack


class _Operator(NamedTuple):
    """What differs between ONNX's GRU and LSTM."""

    block_order: tuple[int, ...]  # where ONNX keeps each of our row blocks
    default_activations: list[str]
    own_attribute: str
    states: list[str]


_OPERATORS = {
    # ONNX's blocks are update, reset, candidate.
    "GRU": _Operator((1, 0, 2), ["Sigmoid", "Tanh"], "linear_before_reset", ["initial_h"]),
    # ONNX's blocks are input, output, forget, candidate.
    "LSTM": _Operator(
        (0, 2, 3, 1), ["Sigmoid", "Tanh", "Tanh"], "input_forget", ["initial_h", "initial_c"]
    ),
}
# What ONNX Runtime's quantize_dynamic makes of an LSTM node. It has the same inputs, with W and R
# transposed, and then the scales and zero points of those two.
QUANTISED_LSTM = "com.microsoft.DynamicQuantizeLSTM"
_FIRST_SCALE_INPUT = 8
CELL_OF_OPERATOR = {"GRU": "GRU", "LSTM": "LSTM", QUANTISED_LSTM: "LSTM"}
_PEEPHOLE_ORDER = [0, 2, 1]  # ONNX's are input, output, forget
_FIRST_STATE_INPUT, _PEEPHOLE_INPUT = 5, 7
_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_ATTRIBUTES = {
    *("direction", "hidden_size", "clip", "layout", "output_sequence"),
    *("activations", "activation_alpha", "activation_beta"),
}
_PLAIN_ACTIVATIONS: dict[str, Activation] = {"sigmoid": "sigmoid", "tanh": "tanh", "relu": "relu"}
# The slope and midpoint of our hard sigmoid. The slope is rounded to float32, as attributes are.
_HARD_SIGMOID = float(np.float32(0.2)), 0.5
_CANDIDATE = 2  # its place among the row blocks of either of our cells


class _ScaledActivation(NamedTuple):
    """An ONNX activation as kind(scale * x + shift). The weights absorb the scale and shift."""

    kind: Activation
    scale: float = 1
    shift: float = 0


def convert_node(
    node: ir.Node,
    read: Callable[[ir.Value | None, str], Array | None],
    batch_first: bool | None,
    precision: Precision = "full",
) -> GRUStack | LSTMStack:
    """Convert a GRU or LSTM node's weights and attributes. Its states and lengths are not read.

    `read` gets an input's array, as Constants.read does.
    """
    cell = CELL_OF_OPERATOR[operator_of(node)]
    operator, attributes = _OPERATORS[cell], attributes_of(node)
    if unknown := attributes.keys() - _ATTRIBUTES - {operator.own_attribute}:
        raise ValueError(f"unsupported attributes: {listing(sorted(unknown))}")
    if attributes.get("input_forget"):
        raise ValueError("input_forget, which couples the input and forget gates, is not supported")
    direction = attributes.get("direction", "forward")
    if direction not in _REVERSED:
        raise ValueError(f"direction must be one of {listing(_REVERSED)}, not {direction!r}")
    count, blocks = len(_REVERSED[direction]), len(_OPERATORS[cell].block_order)
    activations = _activations(attributes, operator.default_activations, count)
    time_major = not read_flag(attributes.get("layout", 0), "layout")

    def stored(position: int, role: str) -> Array | None:
        return read(input_of(node, position), role)

    w, r, b = (stored(position, role) for position, role in enumerate("WRB", 1))
    if w is None or r is None:
        raise ValueError("it lacks its input W or R")
    if operator_of(node) == QUANTISED_LSTM:
        w = _dequantise(stored, w, "W", _FIRST_SCALE_INPUT)
        r = _dequantise(stored, r, "R", _FIRST_SCALE_INPUT + 2)
    check_shape(r, "R", count, f"{blocks}H", "H")
    _, hidden = identify_cell(r[0], "R[0]", gate_axis=0, cells=[cell])
    if attributes.get("hidden_size", hidden) != hidden:
        raise ValueError(f"hidden_size is {attributes['hidden_size']}, but R has shape {r.shape}")
    check_shape(w, "W", count, blocks * hidden, "E")
    if b is not None:
        check_shape(b, "B", count, 2 * blocks * hidden)
    if (p := stored(_PEEPHOLE_INPUT, "P")) is not None:
        check_shape(p, "P", count, 3 * hidden)

    def convert(i: int, reverse: bool) -> GRU | LSTM:
        arrays = [w[i], r[i], *([] if b is None else np.split(b[i], 2))]
        weights = [reorder_blocks(array, operator.block_order) for array in arrays]
        gates, other = activations[i]
        by_block = [other if block == _CANDIDATE else gates for block in range(blocks)]
        scales, shifts = (np.repeat(each, hidden) for each in list(zip(*by_block, strict=True))[1:])
        if (scales != 1).any() or shifts.any():
            weights += [np.zeros(len(scales), w.dtype)] * (4 - len(weights))
            weights = [(array.T * scales).T for array in weights]
            weights[2] += shifts
            weights = [array.astype(np.promote_types(w.dtype, np.float32)) for array in weights]
        options: dict[str, Any] = {
            "gate_activation": gates.kind,
            "activation": other.kind,
            "preactivation_clip": attributes.get("clip"),
            "reverse": reverse,
            "precision": precision,
            "batch_first": read_batch_first(batch_first, time_major),
        }
        if cell == "GRU":
            return GRU(*weights, reset_after=bool(attributes.get("linear_before_reset")), **options)
        if p is not None:
            options["peephole"] = p[i].reshape(3, hidden)[_PEEPHOLE_ORDER] * np.float32(gates.scale)
        return LSTM(*weights, **options)

    return make_stack([[convert(*each) for each in enumerate(_REVERSED[direction])]])


def _dequantise(
    stored: Callable[[int, str], Array | None], integers: Array, role: str, position: int
) -> Array:
    """Turn a quantised LSTM's W or R into floats, in the standard LSTM's layout.

    Its scale is the input at `position`, and its zero point the next. Each is per direction or per
    column.
    """
    check_shape(integers, role, "D", "E", "4H")
    factors = []
    for index, name in enumerate([f"{role}_scale", f"{role}_zero_point"], position):
        factor = stored(index, name)
        if factor is None or factor.shape not in (integers.shape[:1], integers.shape[::2]):
            raise ValueError(
                f"{name} must have shape {integers.shape[:1]} or {integers.shape[::2]}"
            )
        factors.append(factor.astype(np.float32).reshape(len(factor), -1, 1))
    scale, zero = factors
    return np.asarray((integers.swapaxes(1, 2).astype(np.float32) - zero) * scale)


def refuse_stored_states(node: ir.Node, constants: Constants) -> None:
    """Raise a ValueError if the model itself gives a node a first state that may not be zero."""
    stored = [
        f"its {role} comes from {origin}"
        for position, role in enumerate(
            _OPERATORS[CELL_OF_OPERATOR[operator_of(node)]].states, _FIRST_STATE_INPUT
        )
        if (origin := nonzero_origin(input_of(node, position), role, constants))
    ]
    if stored:
        raise ValueError(
            f"{' and '.join(stored)}, but a seqkern model keeps no state; "
            "convert with ignore_initial_h=True, and pass that state in each call"
        )


def _activations(
    attributes: dict[str, Any], defaults: list[str], directions: int
) -> list[tuple[_ScaledActivation, _ScaledActivation]]:
    """Read each direction's two activations: that of its gates, and that of the rest."""
    names = attributes.get("activations") or defaults * directions
    if len(names) != len(defaults) * directions:
        raise ValueError(f"activations must hold {len(defaults) * directions} names, not {names}")
    # Only functions that have parameters take one from these lists.
    alphas, betas = (iter(attributes.get(f"activation_{p}", [])) for p in ("alpha", "beta"))

    def read(name: str) -> _ScaledActivation:
        kind = name.lower()
        if kind in _PLAIN_ACTIVATIONS:
            return _ScaledActivation(_PLAIN_ACTIVATIONS[kind])
        if kind == "affine" and (next(alphas, None), next(betas, None)) == (1, 0):
            return _ScaledActivation("identity")
        if kind == "hardsigmoid":
            slope, middle = _HARD_SIGMOID
            scale, shift = next(alphas, slope) / slope, (next(betas, middle) - middle) / slope
            return _ScaledActivation("hard_sigmoid", scale, shift)
        raise ValueError(
            f"activation {name!r} is not supported, only Sigmoid, Tanh, Relu, HardSigmoid, and "
            "Affine with activation_alpha 1 and activation_beta 0"
        )

    pairs = []
    for first in range(0, len(names), len(defaults)):
        own = names[first : first + len(defaults)]
        gates, *others = map(read, own)
        if len(set(others)) > 1:
            raise ValueError(
                f"activations {own} are not supported: the third, for the cell state, must be "
                "the same as the second, for the candidate"
            )
        # Weights cannot scale what is clipped first, nor an LSTM's cell state.
        exact = [gates, *others] if "clip" in attributes else others[1:]
        if any(each != _ScaledActivation(each.kind) for each in exact):
            raise ValueError(
                "activation 'HardSigmoid' needs activation_alpha 0.2 and activation_beta 0.5 "
                "where there is a clip, and for an LSTM's cell state"
            )
        pairs.append((gates, others[0]))
    return pairs
