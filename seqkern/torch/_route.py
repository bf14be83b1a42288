"""Decides whether a call runs on seqkern's kernels or on PyTorch's own operators."""

from collections.abc import Iterable
from typing import Final, Literal, NamedTuple

import torch
from torch import Tensor, is_grad_enabled, strided
from torch.compiler import is_dynamo_compiling

from seqkern._adapter_api import Precision
from seqkern.torch._internals import (
    MISSING,
    count_dispatch_modes,
    count_function_modes,
    has_amx,
    has_avx512_bfloat16,
    is_exporting,
    is_jit_tracing,
    is_transformed,
    records_before_dispatch,
)

Route = Literal["inference", "training", "recorded", "pytorch"]
INFERENCE: Final = "inference"  # on the kernels, with no gradient wanted
TRAINING: Final = "training"  # on the kernels, under autograd
RECORDED: Final = "recorded"  # on PyTorch's operators, because a tracer or a mode must see each one
PYTORCH: Final = "pytorch"  # on PyTorch's operators, for any other reason
ON_KERNELS = (INFERENCE, TRAINING)
PLAIN_TYPES = (Tensor, torch.nn.Parameter)

# Rates of multiply-adds, as multiples of float32's. AMX's is half its nominal rate, and unmeasured.
_OUR_RATES = {"full": 1, "int16": 2, "int8": 4}
_BFLOAT16_RATE = 8 if has_amx() else 2 if has_avx512_bfloat16() else 0.5
# The rest were measured on a Zen 5 core; `python -m bench.compare torch_floor` tests the outcome.
_FLOAT32_PER_NANOSECOND = 120
_COLUMNS_IN_CACHE = 768  # a wider LSTM's recurrent weights do not stay in the second cache
_ROWS_TO_READ_WEIGHTS = 4  # so a step on fewer rows than this takes just as long
# What PyTorch spends beyond its products, in nanoseconds:
_LINEAR_CALL, _LINEAR_WEIGHT = 12e3, 0.05
_FUSED_CALL, _FUSED_WEIGHT = 65e3, 0.3  # oneDNN's LSTM, which first repacks its weights
_UNFUSED_STEP, _UNFUSED_GATE = 30e3, 0.8  # any other cell, which is a dozen operators a step
_CAST = 0.15  # and what we spend on a number that passes through float32


class Work(NamedTuple):
    """The size of a call that PyTorch would run in bfloat16."""

    form: Literal["linear", "fused", "unfused"]
    precision: Precision  # that the kernels would use
    weights: int
    rows: int
    steps: int
    layers: int  # times directions
    columns: int  # of one layer's products; for a linear layer, the numbers that we cast per row


def _bfloat16_wins(work: Work, training: bool) -> bool:
    """True if PyTorch's faster products would repay its overheads."""
    form, precision, weights, rows, steps, layers, columns = work
    if form == "linear":
        overhead = _LINEAR_CALL + weights * _LINEAR_WEIGHT - rows * columns * _CAST
    elif form == "unfused":
        overhead = layers * (steps * _UNFUSED_STEP + rows * columns * _UNFUSED_GATE)
    elif training:  # its backward pass repacks the weights twice more
        overhead = _FUSED_CALL + 3 * weights * _FUSED_WEIGHT
    else:
        overhead = _FUSED_CALL + weights * _FUSED_WEIGHT
        if columns > _COLUMNS_IN_CACHE:
            rows = max(rows, steps * _ROWS_TO_READ_WEIGHTS)
    saved = 1 / _OUR_RATES[precision] - 1 / _BFLOAT16_RATE
    return rows * weights * saved > overhead * _FLOAT32_PER_NANOSECOND


def choose_route(tensors: Iterable[Tensor | None], work: Work | None = None) -> Route:
    """Decide where a call on these tensors runs. None stands for one that was left out.

    Given `work`, a call also goes to PyTorch if its bfloat16 products should be faster.
    """
    if MISSING or is_transformed():
        return PYTORCH
    if is_dynamo_compiling():
        if is_exporting():
            return RECORDED
    # A mode that records before dispatch comes with a function mode, which is quicker to ask for.
    elif (
        is_jit_tracing()
        or count_dispatch_modes()
        or (count_function_modes() and records_before_dispatch())
    ):
        return RECORDED
    route: Route = INFERENCE
    for tensor in tensors:
        if tensor is not None:
            if not (
                type(tensor) in PLAIN_TYPES
                and tensor.is_cpu
                and tensor.layout is strided
                and not tensor.is_nested
            ):
                return PYTORCH
            if tensor.requires_grad and is_grad_enabled():
                route = TRAINING
    if work is not None and _bfloat16_wins(work, route == TRAINING):
        return PYTORCH
    return route
