"""Records ONNX's GRU and LSTM nodes as forward recurrences."""

from typing import Any

import numpy as np
import onnx_ir as ir

from seqkern._adapter_api import CELLS, Array, options_of
from seqkern.convert._onnx_cells import convert_node
from seqkern.onnx._plan.calls import Call, Entry, constant
from seqkern.onnx._plan.operations import Recurrence
from seqkern.onnx._plan.trace import FLOAT, Computed, Tensor

_BIAS, _LENGTHS, _FIRST_STATE = 3, 4, 5  # among a node's inputs


def _record_layer(call: Call, layer: Any, x: Array, states: Array, has_bias: bool) -> Array:
    """Record a layer on (time, sequences, inputs). Returns the outputs, then a last cell state."""
    (length, sequences, _), trace = x.shape, call.trace
    trace.count_multiply_adds(length * sequences * sum(each.size for each in layer.weights[:2]))
    trace.spend([length, sequences, len(layer.weights[0]) + x.shape[2]])
    result = trace.new_ids((length + len(states) - 1, sequences, layer.hidden_size))
    options, weights = options_of(layer) | {"reverse": False}, list(layer.weights)
    # ONNX Runtime's gates saturate if the node has a bias, so a stream outlives a NaN.
    step = Recurrence(
        result, x, states, type(layer), weights, options, has_bias, call.node, trace.coarsest
    )
    return trace.record(step)


def _cell(call: Call, *given: Tensor | None) -> tuple[Computed, ...]:
    """Record a recurrence for each direction and each length among the sequences."""
    inputs: list[Any] = [*given, *[None] * (8 - len(given))]
    stored = dict(zip(call.node.inputs, inputs, strict=False))

    def read(value: ir.Value | None, role: str) -> Array | None:
        return None if value is None else constant(stored[value], role)

    (level,) = convert_node(call.node, read, batch_first=True).layers
    layers = level if isinstance(level, tuple) else (level,)
    if inputs[0].dtype != FLOAT or inputs[1].dtype != FLOAT:
        raise ValueError(f"it works in {inputs[1].dtype}, not float32")

    def time_major(ids: Array) -> Array:
        return ids.swapaxes(0, 1) if call.get("layout") else ids

    x, hidden = time_major(call.trace.ids_of(inputs[0])), layers[0].hidden_size
    (length, sequences, width), state_count = x.shape, CELLS[call.node.op_type].state_count
    lengths = np.array(call.integers("sequence_lens", inputs[_LENGTHS], [length] * sequences))
    if width != layers[0].input_size or len(lengths) != sequences or not x.size:
        raise ValueError(f"its input has shape {x.shape}, which does not fit or is empty")
    if lengths.min() < 0 or lengths.max() > length:
        raise ValueError("its sequence_lens are out of range")
    call.trace.spend([length + state_count, len(layers), sequences, hidden])
    y = np.zeros((length, len(layers), sequences, hidden), np.int64)
    first, last = np.zeros((2, state_count, *y.shape[1:]), np.int64)
    for i, state in enumerate(inputs[_FIRST_STATE : _FIRST_STATE + state_count]):
        if state is not None:
            first[i] = time_major(call.trace.ids_of(state))
    for steps in np.unique(lengths[lengths > 0]).tolist():
        rows = lengths == steps
        for direction, layer in enumerate(layers):
            order = slice(steps - 1, None, -1) if layer.reverse else slice(steps)
            states = first[:, direction][:, rows]
            result = _record_layer(call, layer, x[order, rows], states, inputs[_BIAS] is not None)
            y[:, direction][order, rows] = result[:steps]
            last[:, direction][:, rows] = result[steps - 1 :]
    outputs = y.transpose(2, 0, 1, 3) if call.get("layout") else y, *map(time_major, last)
    return tuple(Computed(call.trace, ids) for ids in outputs)


RECURRENCES: dict[str, Entry] = dict.fromkeys(CELLS, _cell)
