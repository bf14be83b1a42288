"""ONNX's GRU and LSTM nodes, whose weights have a leading axis of directions."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from seqkern._core import read_flag
from seqkern._types import Activation, Array, Precision
from seqkern.convert._shared import (
    BLOCKS,
    check_shape,
    errors_in,
    identify_cell,
    listing,
    make_stack,
    read_batch_first,
    reorder_blocks,
)
from seqkern.recurrent import GRU, LSTM, GRUStack, LSTMStack

if TYPE_CHECKING:
    from seqkern.convert._onnx_graph import Node


class _Operator(NamedTuple):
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
_CELLS = {"GRU": "GRU", "LSTM": "LSTM", QUANTISED_LSTM: "LSTM"}
_PEEPHOLE_ORDER = [0, 2, 1]  # ONNX's are input, output, forget
_FIRST_STATE_INPUT, _PEEPHOLE_INPUT = 5, 7
_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_ATTRIBUTES = {
    *("direction", "hidden_size", "clip", "layout", "output_sequence"),
    *("activations", "activation_alpha", "activation_beta"),
}
_PLAIN_ACTIVATIONS: dict[str, Activation] = {"sigmoid": "sigmoid", "tanh": "tanh", "relu": "relu"}
# Attributes are float32, in which 0.2 is another number.
_HARD_SIGMOID = float(np.float32(0.2)), 0.5


def from_onnx(
    model: Any, *, batch_first: bool | None = None, ignore_initial_h: bool = False
) -> dict[str, GRUStack | LSTMStack]:
    """Convert every GRU and LSTM node of an ONNX model, subgraphs and functions included.

    It needs the ``onnx`` package. Weights must be stored in the model; nodes that rearrange, cast
    or dequantise them are followed. A node's ``sequence_lens`` becomes your `offsets`, and its
    ``initial_h`` and ``initial_c`` your first state. To run the whole graph, use `seqkern.onnx`.

    Parameters
    ----------
    model : onnx.ModelProto, bytes, path-like or binary file
    batch_first : bool, optional
        Whether the results read 3-D input as (B, T, E) or (T, B, E). If it is left out, a node with
        ``layout=1`` gives the first, and one with ONNX's time-major default refuses 3-D input.
    ignore_initial_h : bool
        Accept nodes whose ``initial_h`` or ``initial_c`` is stored in the model and may not be
        zero. You must then pass that state in each call.

    Returns
    -------
    dict of str to GRUStack or LSTMStack
        One stack of one layer per node, in graph order. An unnamed node goes by its first output,
        and a repeated name gains ``#2``, ``#3`` and so on.

    Raises
    ------
    ValueError
        If there is no such node, or one is malformed or has an option that seqkern lacks.

    Examples
    --------
    >>> import onnx.parser
    >>> model = onnx.parser.parse_model('''
    ...     <ir_version: 8, opset_import: ["": 14]>
    ...     g (float[T, B, 1] x) => (float[T, 1, B, 1] y)
    ...     <float[1, 3, 1] w = {1, 2, 3}> { y = GRU <hidden_size = 1> (x, w, w) }''')
    >>> sk.convert.from_onnx(model, batch_first=True)
    {'y': GRUStack([GRU(input_size=1, hidden_size=1, dtype=float32, reset_after=False)])}
    """
    try:
        from seqkern.convert._onnx_graph import load_model, read_nodes
        from seqkern.convert._onnx_spelled_out import spelled_out_cells
    except ModuleNotFoundError as error:
        error.add_note('from_onnx needs the onnx package: pip install "seqkern[onnx]"')
        raise

    ignore_initial_h = read_flag(ignore_initial_h, "ignore_initial_h")
    nodes = read_nodes(load_model(model))
    stacks: dict[str, GRUStack | LSTMStack] = {}
    for name, node in by_name(node for node in nodes if node.operator in _CELLS).items():
        with errors_in(f"{node.operator} node {name!r}"):
            stacks[name] = convert_node(node, batch_first)
            if not ignore_initial_h:
                _refuse_stored_states(node)
    if not stacks:
        for node, reason in spelled_out_cells(nodes).items():
            raise ValueError(f"model has no GRU or LSTM node; at {node.name!r}, {reason}")
        operators = {str(node.operator) for node in nodes}  # one that is not UTF-8 is bytes
        recurrent_first = sorted(operators, key=lambda op: (not op.endswith(("LSTM", "RNN")), op))
        raise ValueError(f"model has no GRU or LSTM node; found {listing(recurrent_first)}")
    return stacks


def by_name(nodes: Iterable["Node"]) -> dict[str, "Node"]:
    """A repeated name gains #2, #3 and so on."""
    named: dict[str, Node] = {}
    repeats: dict[str, int] = {}
    for node in nodes:
        name = node.name
        while name in named:
            repeats[node.name] = repeats.get(node.name, 1) + 1
            name = f"{node.name}#{repeats[node.name]}"
        named[name] = node
    return named


def convert_node(
    node: "Node", batch_first: bool | None, precision: Precision = "full"
) -> GRUStack | LSTMStack:
    """One GRU or LSTM node's weights and attributes. Its states and lengths are left to calls."""
    cell = _CELLS[node.operator]
    operator, attributes = _OPERATORS[cell], node.attributes()
    if unknown := attributes.keys() - _ATTRIBUTES - {operator.own_attribute}:
        raise ValueError(f"unsupported attributes: {listing(sorted(unknown))}")
    if attributes.get("input_forget"):
        raise ValueError("input_forget, which couples the input and forget gates, is not supported")
    direction = attributes.get("direction", b"forward").decode()
    if direction not in _REVERSED:
        raise ValueError(f"direction must be one of {listing(_REVERSED)}, not {direction!r}")
    count, blocks = len(_REVERSED[direction]), BLOCKS[cell]
    activations = _activations(attributes, operator.default_activations, count)
    time_major = not read_flag(attributes.get("layout", 0), "layout")

    w, r, b = (node.stored_input(position, role) for position, role in enumerate("WRB", 1))
    if w is None or r is None:
        raise ValueError("it lacks its input W or R")
    if node.operator == QUANTISED_LSTM:
        w = _dequantise(node, w, "W", _FIRST_SCALE_INPUT)
        r = _dequantise(node, r, "R", _FIRST_SCALE_INPUT + 2)
    check_shape(r, "R", count, f"{blocks}H", "H")
    _, hidden = identify_cell(r[0], "R[0]", gate_axis=0, cells=[cell])
    if attributes.get("hidden_size", hidden) != hidden:
        raise ValueError(f"hidden_size is {attributes['hidden_size']}, but R has shape {r.shape}")
    check_shape(w, "W", count, blocks * hidden, "E")
    if b is not None:
        check_shape(b, "B", count, 2 * blocks * hidden)
    if (p := node.stored_input(_PEEPHOLE_INPUT, "P")) is not None:
        check_shape(p, "P", count, 3 * hidden)

    def convert(i: int, reverse: bool) -> GRU | LSTM:
        arrays = [w[i], r[i], *([] if b is None else np.split(b[i], 2))]
        weights = [reorder_blocks(array, operator.block_order) for array in arrays]
        options: dict[str, Any] = {
            "gate_activation": activations[i][0],
            "activation": activations[i][1],
            "preactivation_clip": attributes.get("clip"),
            "reverse": reverse,
            "precision": precision,
            "batch_first": read_batch_first(batch_first, time_major),
        }
        if cell == "GRU":
            return GRU(*weights, reset_after=bool(attributes.get("linear_before_reset")), **options)
        if p is not None:
            options["peephole"] = p[i].reshape(3, hidden)[_PEEPHOLE_ORDER]
        return LSTM(*weights, **options)

    return make_stack([[convert(*each) for each in enumerate(_REVERSED[direction])]])


def _dequantise(node: "Node", integers: Array, role: str, position: int) -> Array:
    """A quantised LSTM's matrix, whose scale and zero point are per direction or per column."""
    check_shape(integers, role, "D", "E", "4H")
    factors = []
    for index, name in enumerate([f"{role}_scale", f"{role}_zero_point"], position):
        factor = node.stored_input(index, name)
        if factor is None or factor.shape not in (integers.shape[:1], integers.shape[::2]):
            raise ValueError(
                f"{name} must have shape {integers.shape[:1]} or {integers.shape[::2]}"
            )
        factors.append(factor.astype(np.float32).reshape(len(factor), -1, 1))
    scale, zero = factors
    return np.asarray((integers.swapaxes(1, 2).astype(np.float32) - zero) * scale)


def _refuse_stored_states(node: "Node") -> None:
    stored = [
        f"its {role} comes from {origin}"
        for position, role in enumerate(
            _OPERATORS[_CELLS[node.operator]].states, _FIRST_STATE_INPUT
        )
        if (origin := node.nonzero_origin(position, role))
    ]
    if stored:
        raise ValueError(
            f"{' and '.join(stored)}, but a seqkern model keeps no state; "
            "convert with ignore_initial_h=True, and pass that state in each call"
        )


def _activations(
    attributes: dict[str, Any], defaults: list[str], directions: int
) -> list[tuple[Activation, Activation]]:
    """Each direction's activations: of its gates, and of the rest."""
    names = [name.decode() for name in attributes.get("activations", [])] or defaults * directions
    if len(names) != len(defaults) * directions:
        raise ValueError(f"activations must hold {len(defaults) * directions} names, not {names}")
    # Only functions that have parameters take one from these lists.
    alphas, betas = (iter(attributes.get(f"activation_{p}", [])) for p in ("alpha", "beta"))

    def read(name: str) -> Activation:
        kind = name.lower()
        if kind in _PLAIN_ACTIVATIONS:
            return _PLAIN_ACTIVATIONS[kind]
        if kind == "affine" and (next(alphas, None), next(betas, None)) == (1, 0):
            return "identity"
        alpha, beta = _HARD_SIGMOID
        if kind == "hardsigmoid" and (next(alphas, alpha), next(betas, beta)) == (alpha, beta):
            return "hard_sigmoid"
        raise ValueError(
            f"activation {name!r} is not supported, only Sigmoid, Tanh, Relu, Affine with "
            "activation_alpha 1 and activation_beta 0, and HardSigmoid with 0.2 and 0.5"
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
        pairs.append((gates, others[0]))
    return pairs
