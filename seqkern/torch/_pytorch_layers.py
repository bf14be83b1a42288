"""Runs PyTorch's own GRU and LSTM, on ragged batches too. Each function returns y and states."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from seqkern.torch._operator import Inputs
from seqkern.torch._ragged import lengths_of, packing_of, sequence_of_each_row

# The weights of each layer and direction are listed in this order, with None for any that it lacks.
WEIGHT_KINDS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")
# Added to an LSTM's gates, these shut the input and hold the cell state exactly. They fit float16.
HOLD_CELL_STATE = (-1e4, 1e4, 0.0, 0.0)


def run_layers(
    cell: str, directions: int, rows: Inputs, states: Inputs, weights: Inputs
) -> list[Tensor]:
    """Call torch.gru or torch.lstm.

    `rows` is [x], time-major, or a PackedSequence's [data, batch_sizes].
    """
    given = [weight for weight in weights if weight is not None]
    layers = len(weights) // len(WEIGHT_KINDS) // directions
    # No dropout, and training mode, without which cuDNN has no backward pass.
    flags = [weights[2] is not None, layers, 0.0, True, directions == 2]
    batch_first = [False] if len(rows) == 1 else []
    if cell == "lstm":
        return list(torch.lstm(*rows, states, given, *flags, *batch_first))  # type: ignore[call-overload]
    return list(torch.gru(*rows, states[0], given, *flags, *batch_first))  # type: ignore[call-overload]


def run_by_packing(
    cell: str, directions: int, x: Tensor, offsets: Tensor, states: Inputs, weights: Inputs
) -> list[Tensor]:
    """Run a ragged batch by arranging it as a PackedSequence."""
    # PyTorch refuses a batch with no rows, so a sequence of one row goes at the end.
    x, *states = [pad(tensor, (0, 0, 0, 1)) for tensor in (x, *states)]
    places, batch_sizes, ranks = packing_of(torch.cat([offsets, offsets[-1:] + 1]), len(x))
    order = ranks.argsort()
    with_rows, empty = order[: batch_sizes[0]], order[batch_sizes[0] :]
    first = [state[:, with_rows] for state in states]
    y, *last = run_layers(cell, directions, [x[places.argsort()], batch_sizes], first, weights)
    last = [torch.cat([new, old[:, empty]], 1) for new, old in zip(last, states, strict=True)]
    return [y[places[:-1]], *[state[:, ranks[:-1]] for state in last]]


def run_by_padding(
    cell: str, directions: int, x: Tensor, offsets: Tensor, states: Inputs, weights: Inputs
) -> list[Tensor]:
    """Run a ragged batch by padding it, one layer and direction at a time.

    That takes more memory than packing, but torch.func and ONNX have no packed layers.
    """
    offsets, count = offsets.to(x.device), len(WEIGHT_KINDS)
    sequences, lengths = sequence_of_each_row(offsets, x.shape[0]), lengths_of(offsets)
    forward = torch.arange(x.shape[0], device=x.device) - offsets[sequences]
    steps = forward, lengths[sequences] - 1 - forward
    finals = []
    for first in range(0, len(weights) // count, directions):
        outputs = []
        for i in range(first, first + directions):
            own = [state[i : i + 1] for state in states], weights[i * count : (i + 1) * count]
            y, *last = _run_one_way(cell, x, (steps[i - first], sequences), lengths, *own)
            outputs.append(y)
            finals.append(last)
        x = torch.cat(outputs, 1)
    return [x, *[torch.cat(each) for each in zip(*finals, strict=True)]]


def _run_one_way(
    cell: str,
    x: Tensor,
    places: tuple[Tensor, Tensor],
    lengths: Tensor,
    states: Inputs,
    weights: Inputs,
) -> list[Tensor]:
    """Run one layer in one direction on padded rows. `places` are each row's step and sequence."""
    steps = torch.arange(torch.cat([lengths, lengths.new_ones(1)]).max(), device=x.device)  # type: ignore[call-overload]
    padded = x.new_zeros(steps.shape[0], lengths.shape[0], x.shape[1]).index_put(places, x)
    if cell == "lstm":
        # The output shows every step's h, but not its c. One more input holds c through padding.
        is_padding = (steps[:, None] >= lengths).to(x.dtype)
        hold = x.new_tensor(HOLD_CELL_STATE)[:, None].expand(4, states[1].shape[2])
        padded = torch.cat([padded, is_padding[:, :, None]], 2)
        weights = [torch.cat([weights[0], hold.reshape(-1, 1)], 1), *weights[1:]]
    y, _, *c = run_layers(cell, 1, [padded], states, weights)
    h = torch.cat([states[0], y])[lengths, torch.arange(lengths.shape[0], device=x.device)]
    return [y[places], h[None], *c]
