"""Runs GRU and LSTM layers as an operator.

Its inputs are x, offsets, batch_sizes, the states, and then WEIGHT_KINDS for each layer and
direction. x is (T, B, E), or the rows of a ragged batch or of a PackedSequence.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seqkern._adapter_api import (
    CELLS,
    backward_borrowed,
    run_borrowed,
    saved_size,
    time_major_offsets,
)
from seqkern.torch._arrays import as_arrays
from seqkern.torch._bridge import is_tracing
from seqkern.torch._internals import is_transformed
from seqkern.torch._operator import Inputs, Operator
from seqkern.torch._pytorch_layers import WEIGHT_KINDS, run_by_packing, run_by_padding, run_layers

STATE_COUNTS = {name.lower(): cell.state_count for name, cell in CELLS.items()}


def split_inputs(inputs: Inputs, cell: str) -> tuple[Any, Any, Any, Inputs, Inputs]:
    """Split the operator's inputs into x, offsets, batch_sizes, states and weights."""
    end = 3 + STATE_COUNTS[cell]
    return inputs[0], inputs[1], inputs[2], inputs[3:end], inputs[end:]


def _row_layout(offsets: Any, batch_sizes: Any) -> Any:
    """Get what the kernels take as offsets, for a ragged batch or a PackedSequence."""
    return offsets if batch_sizes is None else time_major_offsets(batch_sizes)


def _state_shapes(inputs: Inputs, cell: str) -> list[tuple[int, ...]]:
    """Work out the shape of h, and for an LSTM that of c."""
    x, offsets, batch_sizes, states, weights = split_inputs(inputs, cell)
    if offsets is not None:
        sequences = [offsets.shape[0] - 1]
    elif batch_sizes is None:
        sequences = x.shape[1:-1]  # none, for the (T, E) of one sequence
    else:
        sequences = [batch_sizes[0].item() if states[0] is None else states[0].shape[1]]
    layers, (gates, width) = len(weights) // len(WEIGHT_KINDS), weights[1].shape
    return [(layers, *sequences, width), (layers, *sequences, gates // 4)][: len(states)]


class Layers(Operator):
    name = "layers"
    option_schema = ", str cell, int directions"
    saves = 1

    def run(self, inputs: Inputs, save: bool, *options: Any) -> list[Tensor]:
        x, offsets, batch_sizes, states, weights = split_inputs(as_arrays(inputs), options[0])
        layout = _row_layout(offsets, batch_sizes)
        # In PyTorch's memory, so that the caller can resize them like any other tensors.
        results = self.empty_outputs(inputs, False, *options)
        out = as_arrays(results)
        saved = run_borrowed(options[0], options[1], weights, x, layout, states, out, save)
        return results if saved is None else [*results, torch.from_numpy(saved)]

    def empty_outputs(self, inputs: Inputs, save: bool, *options: Any) -> list[Tensor]:
        cell, directions = options[:2]
        x, shapes = inputs[0], _state_shapes(inputs, cell)
        layers, width = shapes[0][0], shapes[0][-1]
        outputs = [x.new_empty(*shape) for shape in [(*x.shape[:-1], directions * width), *shapes]]
        if save:
            hidden, rows = shapes[-1][2], x.shape[0] * (x.shape[1] if x.dim() == 3 else 1)
            projection = 0 if inputs[-1] is None else int(width)
            size = saved_size(cell, layers, int(hidden), projection, rows)
            outputs.append(x.new_empty(size))
        return outputs

    def gradients(
        self, arrays: Inputs, saved: Inputs, grads: Inputs, needed: Sequence[bool], *options: Any
    ) -> Sequence[Any]:
        cell, directions = options
        x, offsets, batch_sizes, states, weights = split_inputs(arrays, cell)
        call = cell, directions, weights, x, _row_layout(offsets, batch_sizes), states
        grad_x, grad_states, grad_weights = backward_borrowed(
            *call, saved[0], grads[0], grads[1:], needed[0]
        )
        return grad_x, None, None, *grad_states, *grad_weights

    def can_be_recorded(self, inputs: Inputs) -> bool:
        # PyTorch's layers must know the number of steps, which only its old tracer lets vary.
        return inputs[1] is None or is_tracing()

    def in_pytorch(self, inputs: Inputs, *options: Any) -> list[Tensor]:
        cell, directions = options[:2]
        x, offsets, batch_sizes, states, weights = split_inputs(inputs, cell)
        if states[0] is None:
            states = [x.new_zeros(shape) for shape in _state_shapes(inputs, cell)]
        if offsets is None:
            rows = [x] if batch_sizes is None else [x, batch_sizes]
            return run_layers(cell, directions, rows, states, weights)
        run = run_by_padding if is_tracing() or is_transformed() else run_by_packing
        return run(cell, directions, x, offsets, states, weights)


LAYERS = Layers()
