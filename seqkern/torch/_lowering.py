"""Works out the result types and the size of calls in half precision or under autocast."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from seqkern._adapter_api import Precision, integers_repay
from seqkern.torch._internals import constant_in_graphs
from seqkern.torch._operator import Inputs
from seqkern.torch._pytorch_layers import WEIGHT_KINDS
from seqkern.torch._route import Work

_AUTOCAST_DTYPES = {torch.float32, torch.bfloat16, torch.float16}


def types_agree(tensors: Inputs) -> bool:
    """True if PyTorch's layers would accept these tensors' types in one call."""
    dtypes = {tensor.dtype for tensor in tensors if tensor is not None}
    if len(dtypes) == 1:
        return bool(tensors[0].is_floating_point())
    return torch.is_autocast_enabled(tensors[0].device.type) and dtypes <= _AUTOCAST_DTYPES


def product_dtype(x: Tensor) -> torch.dtype:
    """Get the type that PyTorch would multiply `x` in."""
    if (dtype := x.dtype) == torch.float64 or not x.is_cpu or not torch.is_autocast_enabled("cpu"):
        return dtype
    return torch.get_autocast_dtype("cpu")


@functools.cache
def _fuses_packed_input() -> bool:
    """True if this PyTorch gives oneDNN a PackedSequence whose sequences have one length."""
    x = nn.utils.rnn.PackedSequence(
        torch.zeros(1, 1, device="cpu"), torch.tensor([1], device="cpu")
    )
    with torch.random.fork_rng([]), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        layer = nn.LSTM(1, 1, device="cpu", dtype=torch.float32)
        with torch.autocast("cpu", torch.bfloat16):
            try:
                return bool(nn.LSTM.forward(layer, x)[0].data.dtype == torch.bfloat16)
            except RuntimeError:  # oneDNN's, on a CPU where it has no bfloat16
                return True


def _is_fused(layer: nn.Module, offsets: Any, batch_sizes: Any) -> bool:
    """True if PyTorch would run the whole call as one operator of oneDNN."""
    return (
        isinstance(layer, nn.LSTM)
        and not layer.proj_size
        and offsets is None
        and bool(torch.backends.mkldnn.enabled)
        and (batch_sizes is None or (batch_sizes[0] == batch_sizes[-1] and _fuses_packed_input()))
    )


def result_dtypes(layer: nn.Module, inputs: Inputs) -> list[torch.dtype]:
    """Give the types of y, h and c, for x, offsets, batch_sizes and any states.

    Under autocast, PyTorch lowers its products and promotes the rest.
    """
    x, offsets, batch_sizes, *states = inputs
    lower = product_dtype(x)
    if not states or _is_fused(layer, offsets, batch_sizes):
        return [lower] * 3
    carried = torch.promote_types(lower, (x if states[-1] is None else states[-1]).dtype)
    return [lower, lower, carried] if getattr(layer, "proj_size", 0) else [carried] * 3


@constant_in_graphs
def _takes_integers(columns: int, depth: int) -> bool:
    """True if a matrix of this size is multiplied in integers, where those are asked for."""
    return integers_repay(depth, columns)


def bfloat16_work(layer: Any, inputs: Inputs, weights: Inputs, precision: Precision) -> Work | None:
    """Size a call for choose_route(), if PyTorch could take it and would multiply in bfloat16."""
    x, offsets, batch_sizes = inputs[:3]
    if offsets is not None or not isinstance(x, Tensor) or product_dtype(x) != torch.bfloat16:
        return None
    is_linear = len(weights) == 2
    last = weights[0 if is_linear else 1].shape  # the matrix that every step waits for
    if x.is_nested or x.dim() == 0 or len(last) != 2:
        return None
    columns, depth, rows = last[0], last[1], x.numel() // max(1, x.shape[-1])
    precision = precision if _takes_integers(columns, depth) else "full"
    if is_linear:
        casts = columns + (depth if x.dtype == torch.bfloat16 else 0)
        return Work("linear", precision, columns * depth, rows, 1, 1, casts)
    steps = 1
    if isinstance(layer, nn.RNNBase):
        by_step = x if batch_sizes is None else batch_sizes
        steps = by_step.shape[1 if layer.batch_first and by_step.dim() == 3 else 0]
    size = sum([weight.numel() for weight in weights if weight is not None])
    form: Any = "fused" if _is_fused(layer, None, batch_sizes) else "unfused"
    return Work(form, precision, size, rows, steps, len(weights) // len(WEIGHT_KINDS), columns)
