"""ONNX's GRU nodes: row blocks update, reset, candidate, behind an axis of directions."""

from typing import TYPE_CHECKING, Any

import numpy as np

from seqkern._types import Activation
from seqkern.convert._shared import check_shape, errors_in, hidden_size, listing, reset_first
from seqkern.recurrent import GRU, GRUStack

if TYPE_CHECKING:
    from seqkern.convert._onnx_graph import Node

_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_ACTIVATIONS: dict[str, Activation] = {"sigmoid": "sigmoid", "tanh": "tanh", "relu": "relu"}
# layout and output_sequence only arrange the node's inputs and outputs.
_ATTRIBUTES = {
    *("direction", "hidden_size", "linear_before_reset", "clip", "layout", "output_sequence"),
    *("activations", "activation_alpha", "activation_beta"),
}


def from_onnx(model: Any, *, ignore_initial_h: bool = False) -> dict[str, GRUStack]:
    """Convert every GRU node of an ONNX model, subgraphs and functions included.

    It needs the ``onnx`` package. Weights must be stored in the model; nodes that only rearrange or
    cast them are followed. A node's ``sequence_lens`` and ``initial_h`` become your `offsets` and
    `h0`.

    Parameters
    ----------
    model : onnx.ModelProto, path-like or binary file
        With D directions, a node's W is (D, 3H, E), its R is (D, 3H, H) and its B is (D, 6H).
    ignore_initial_h : bool
        Accept nodes whose first state is stored in the model and may not be zero. You must then
        pass that state as `h0`.

    Returns
    -------
    dict of str to GRUStack
        One stack of one layer per node, in graph order. An unnamed node goes by its first output,
        and a repeated name gains ``#2``, ``#3`` and so on.

    Raises
    ------
    ValueError
        If there is no GRU node, or one is malformed or has an option that seqkern lacks.

    Examples
    --------
    >>> import onnx.parser
    >>> model = onnx.parser.parse_model('''
    ...     <ir_version: 8, opset_import: ["": 14]>
    ...     g (float[T, B, 1] x) => (float[T, 1, B, 1] y)
    ...     <float[1, 3, 1] w = {1, 2, 3}> { y = GRU <hidden_size = 1> (x, w, w) }''')
    >>> sk.convert.from_onnx(model)
    {'y': GRUStack([GRU(input_size=1, hidden_size=1, dtype=float32, reset_after=False)])}
    """
    try:
        from seqkern.convert._onnx_graph import read_nodes
    except ModuleNotFoundError as error:
        error.add_note('from_onnx needs the onnx package: pip install "seqkern[onnx]"')
        raise

    nodes = read_nodes(model)
    stacks: dict[str, GRUStack] = {}
    for node in nodes:
        if node.operator != "GRU":
            continue
        name, repeat = node.name, 1
        while name in stacks:
            repeat += 1
            name = f"{node.name}#{repeat}"
        with errors_in(f"GRU node {name!r}"):
            stacks[name] = _convert(node)
            if not ignore_initial_h and (origin := node.nonzero_origin(5, "initial_h")):
                raise ValueError(
                    f"its initial_h comes from {origin}, and a GRUStack keeps no state; "
                    "convert with ignore_initial_h=True, and pass that state as h0"
                )
    if not stacks:
        operators = {node.operator for node in nodes}
        recurrent_first = sorted(operators, key=lambda op: (not op.endswith(("LSTM", "RNN")), op))
        raise ValueError(f"model has no GRU node; found {listing(recurrent_first)}")
    return stacks


def _activations(attributes: dict[str, Any], directions: int) -> list[Activation]:
    names = [name.decode() for name in attributes.get("activations", [])]
    names = names or ["Sigmoid", "Tanh"] * directions
    if len(names) != 2 * directions:
        raise ValueError(f"activations must hold {2 * directions} names, not {names}")
    # Only functions that have parameters take one from these lists.
    parameters = zip(
        attributes.get("activation_alpha", []), attributes.get("activation_beta", []), strict=False
    )
    activations: list[Activation] = []
    for name in names:
        if name.lower() in _ACTIVATIONS:
            activations.append(_ACTIVATIONS[name.lower()])
        elif name.lower() == "affine" and next(parameters, None) == (1, 0):
            activations.append("identity")
        else:
            raise ValueError(
                f"activation {name!r} is not supported, only Sigmoid, Tanh, Relu, "
                "and Affine with activation_alpha 1 and activation_beta 0"
            )
    return activations


def _convert(node: "Node") -> GRUStack:
    attributes = node.attributes()
    if unknown := attributes.keys() - _ATTRIBUTES:
        raise ValueError(f"unsupported attributes: {listing(sorted(unknown))}")
    direction = attributes.get("direction", b"forward").decode()
    if direction not in _REVERSED:
        raise ValueError(f"direction must be one of {listing(_REVERSED)}, not {direction!r}")
    count = len(_REVERSED[direction])
    activations = _activations(attributes, count)

    w, r, b = (node.stored_input(position, role) for position, role in enumerate("WRB", 1))
    if w is None or r is None:
        raise ValueError("it lacks its input W or R")
    check_shape(r, "R", count, "3H", "H")
    hidden = hidden_size(r[0], "R[0]", gate_axis=0)
    if attributes.get("hidden_size", hidden) != hidden:
        raise ValueError(f"hidden_size is {attributes['hidden_size']}, but R has shape {r.shape}")
    check_shape(w, "W", count, 3 * hidden, "E")
    if b is not None:
        check_shape(b, "B", count, 6 * hidden)
    grus = [
        GRU(
            *map(reset_first, [w[i], r[i], *([] if b is None else np.split(b[i], 2))]),
            reset_after=bool(attributes.get("linear_before_reset", 0)),
            gate_activation=activations[2 * i],
            activation=activations[2 * i + 1],
            preactivation_clip=attributes.get("clip"),
            reverse=reverse,
        )
        for i, reverse in enumerate(_REVERSED[direction])
    ]
    return GRUStack([(grus[0], grus[1])] if count == 2 else grus)
