"""Runs a call of the drop-in GRU or LSTM, with PyTorch's forms of input, checks and types.

These are functions, since a method's name could clash with one in a user's subclass.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import RNNBase
from torch.nn.utils.rnn import PackedSequence

from seqkern.torch._bridge import (
    KERNEL_DTYPES,
    arithmetic_dtype,
    as_indices,
    cast,
    cast_each,
    is_tracing,
)
from seqkern.torch._internals import flat_weights_of, is_any_autocast_on
from seqkern.torch._layers import LAYERS, STATE_COUNTS
from seqkern.torch._lowering import bfloat16_work, result_dtypes, types_agree
from seqkern.torch._operator import Inputs
from seqkern.torch._pytorch_layers import WEIGHT_KINDS
from seqkern.torch._ragged import check_offsets
from seqkern.torch._route import INFERENCE, ON_KERNELS, RECORDED, Route, choose_route
from seqkern.torch._subclasses import own_forward


class _Call(NamedTuple):
    layer: RNNBase
    route: Route
    weights: Inputs
    offsets: Tensor | None
    batch_sizes: Tensor | None


def weights_of(layer: RNNBase) -> list[Any]:
    """List the WEIGHT_KINDS of each layer and direction, with None for those that it lacks."""
    flat = flat_weights_of(layer)
    weights: list[Any] = []
    count = (4 if layer.bias else 2) + (layer.proj_size > 0)
    for first in range(0, len(flat), count):
        own = flat[first : first + count]
        if not layer.bias:
            own[2:2] = None, None
        weights += own if layer.proj_size else [*own, None]
    return weights


def run_recurrent(layer: RNNBase, input: Any, hx: Any, offsets: Any) -> Any:
    """Give what `forward` returns, or None for a call that PyTorch must take.

    That is also how a wrong argument gets PyTorch's own error.
    """
    if isinstance(input, torch.fx.Proxy):  # one node, as PyTorch's own layers are
        return input.tracer.create_proxy(
            "call_function", own_forward, (layer, input, hx, offsets), {}
        )
    states, weights = _split_state(layer, hx), weights_of(layer)
    packed = isinstance(input, PackedSequence)
    if offsets is not None:
        if packed:
            raise ValueError("give a PackedSequence or offsets, not both")
        return _run_ragged(layer, input, as_indices(offsets, "offsets"), states, weights)
    x, batch_sizes = input[:2] if packed else (input, None)
    tensors, work = [x, *states, *weights], None
    if is_any_autocast_on() or weights[0].dtype not in KERNEL_DTYPES:
        work = bfloat16_work(layer, (x, None, batch_sizes), weights, "full")
    route = choose_route(tensors, work)
    # Strict export cannot trace PyTorch's own forward in 2.7, so it records our equal of it.
    is_ours = route in ON_KERNELS or (route == RECORDED and torch.compiler.is_dynamo_compiling())
    if not (is_ours and types_agree(tensors) and x.numel()):
        return None
    call = _Call(layer, route, weights, None, batch_sizes)
    if packed:
        states = sort_states(input, states)
        _check_rows(layer, x, states, batch_sizes[0], "in a PackedSequence")  # type: ignore[index]
        return join_packed(input, _run(call, x, states))
    return _run_padded(call, x, states) if _shapes_agree(layer, x, states) else None


def sort_states(input: PackedSequence, states: Inputs) -> Inputs:
    """Put first states into the order of the packed sequences."""
    if states[0] is None or input.sorted_indices is None:
        return states
    return [state.index_select(1, input.sorted_indices) for state in states]


def join_packed(input: PackedSequence, results: Inputs) -> Any:
    """Make `forward`'s result from the packed rows and the sorted final states."""
    y, *final = results
    if input.unsorted_indices is not None:
        final = [state.index_select(1, input.unsorted_indices) for state in final]
    return PackedSequence(y, *input[1:]), _join_state(final)


def _split_state(layer: RNNBase, hx: Any) -> Inputs:
    count = STATE_COUNTS[layer.mode.lower()]
    if hx is None:
        return [None] * count
    states = [hx] if count == 1 else list(hx)
    if len(states) != count or not (
        isinstance(states[0], Tensor) and isinstance(states[-1], Tensor)
    ):
        wanted = "a Tensor" if count == 1 else "two Tensors (h, c)"
        raise TypeError(f"hx must be {wanted}, not {type(hx).__name__}; pass offsets by name")
    return states


def _join_state(states: Inputs) -> Any:
    return states[0] if len(states) == 1 else (states[0], states[1])


def _state_shapes(layer: RNNBase, *sequences: int) -> list[tuple[int, ...]]:
    layers = layer.num_layers * (2 if layer.bidirectional else 1)
    widths = layer.proj_size or layer.hidden_size, layer.hidden_size
    return [(layers, *sequences, width) for width in widths[: STATE_COUNTS[layer.mode.lower()]]]


def _shapes_agree(layer: RNNBase, x: Tensor, states: Inputs) -> bool:
    if x.dim() not in (2, 3) or x.shape[-1] != layer.input_size:
        return False
    sequences = [x.shape[0 if layer.batch_first else 1]] if x.dim() == 3 else []
    return states[0] is None or [s.shape for s in states] == _state_shapes(layer, *sequences)


def _check_rows(layer: RNNBase, x: Tensor, states: Inputs, sequences: Any, where: str) -> None:
    """Check the shapes of a ragged or packed batch's rows and states.

    `sequences` is their number: an int for a ragged batch, and a tensor for a PackedSequence.
    """
    ragged = not isinstance(sequences, Tensor)
    error = ValueError if ragged else RuntimeError  # as PyTorch raises
    if x.dim() != 2 or x.shape[1] != layer.input_size:
        raise error(
            f"input must have shape (rows, {layer.input_size}) {where}, not {tuple(x.shape)}"
        )
    if states[0] is not None:
        shapes = _state_shapes(layer, sequences if ragged else int(sequences))
        for name, state, shape in zip(("h0", "c0")[: len(states)], states, shapes, strict=True):
            if state.shape != shape:
                raise error(f"{name} must have shape {shape}, not {tuple(state.shape)}")


def _run_padded(call: _Call, x: Tensor, states: Inputs) -> Any:
    if x.dim() == 2:
        states = [state if state is None else state.unsqueeze(1) for state in states]
        y, *final = _run(call, x.unsqueeze(1), states)
        return y.squeeze(1), _join_state([state.squeeze(1) for state in final])
    # PyTorch's rows are time-major in memory whatever batch_first says. Views of the output,
    # and the dropout masks that a seed gives, depend on that.
    batch_first = call.layer.batch_first
    y, *final = _run(call, x.transpose(0, 1) if batch_first else x, states)
    return y.transpose(0, 1) if batch_first else y, _join_state(final)


def _run_ragged(layer: RNNBase, x: Tensor, offsets: Tensor, states: Inputs, weights: Inputs) -> Any:
    if not isinstance(x, Tensor):
        raise TypeError(f"input must be a tensor, not {type(x).__name__}")
    check_offsets(offsets)
    if not is_tracing():
        _check_rows(layer, x, states, offsets.shape[0] - 1, "when offsets are given")
    if not types_agree(tensors := [x, *states, *weights]):
        dtypes = sorted({str(tensor.dtype) for tensor in tensors if tensor is not None})
        raise ValueError(f"input, hx and the weights must have one float dtype, not {dtypes}")
    call = _Call(layer, choose_route([*tensors, offsets]), weights, offsets, None)
    y, *final = _run(call, x, states)
    return y, _join_state(final)


def _run(call: _Call, x: Tensor, states: Inputs) -> Sequence[Tensor]:
    """Give y and the final states, in the types that PyTorch would."""
    if x.dtype in KERNEL_DTYPES and not is_any_autocast_on():
        return _run_layers(call, x, states, call.weights)
    dtypes = result_dtypes(call.layer, (x, call.offsets, call.batch_sizes, *states))
    dtype = arithmetic_dtype(x)
    states, weights = ([cast(each, dtype) for each in given] for given in (states, call.weights))
    results = _run_layers(call, cast(x, dtype), states, weights)
    return cast_each(results, dtypes)


def drops_out(layer: RNNBase) -> bool:
    return layer.training and layer.dropout > 0 and layer.num_layers > 1


def _run_layers(call: _Call, x: Tensor, states: Inputs, weights: Inputs) -> Sequence[Tensor]:
    """Call the operator once, or once for each layer if there is dropout between them."""
    layer, route, _, offsets, batch_sizes = call
    cell, directions = layer.mode.lower(), 2 if layer.bidirectional else 1
    if route != INFERENCE and torch.is_grad_enabled() and not is_tracing():
        # Save copies for the backward pass, as PyTorch mostly does. Programs rely on that when they
        # change an input in place: `x += gru(x)[0]`.
        x = x.clone(memory_format=torch.contiguous_format)
        states = [state if state is None else state.clone() for state in states]
    if not drops_out(layer):
        return LAYERS.call_by(route, [x, offsets, batch_sizes, *states, *weights], cell, directions)
    count, finals = directions * len(WEIGHT_KINDS), []
    for level in range(layer.num_layers):
        x = torch.nn.functional.dropout(x, layer.dropout) if level else x
        own = slice(level * directions, (level + 1) * directions)
        first = [state if state is None else state[own] for state in states]
        inputs = [x, offsets, batch_sizes, *first, *weights[level * count :][:count]]
        x, *final = LAYERS(inputs, cell, directions)
        finals.append(final)
    return [x, *[torch.cat(each) for each in zip(*finals, strict=True)]]
