"""Records operators that combine numbers along axes: reductions, softmax and normalisations."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from seqkern.onnx._plan.arithmetic import choose, equal
from seqkern.onnx._plan.calls import Call, Entry, axis_of
from seqkern.onnx._plan.trace import FLOAT, Computed, Tensor


def reduce(operation: str, x: Computed, axes: Iterable[int]) -> Computed:
    """Combine along some axes, which are kept with size 1."""
    gone = sorted({axis_of(axis, x.ndim) for axis in axes})
    shape = [1 if axis in gone else size for axis, size in enumerate(x.shape)]
    terms = x.transpose(gone + [axis for axis in range(x.ndim) if axis not in gone])
    count = math.prod(x.shape[axis] for axis in gone)
    return x.trace.reduce(operation, terms.reshape([count, *shape]))


def _sum(x: Computed, axes: Iterable[int]) -> Computed:
    return reduce("add", x, axes)


def _mean(x: Computed, axes: Iterable[int]) -> Computed:
    total = _sum(x, axes)
    return total if total.size == x.size else total / (x.size // total.size)


def _norm(x: Computed, axes: Iterable[int], order: int) -> Computed:
    if order not in (1, 2) or (order == 2 and x.dtype != FLOAT):
        raise ValueError(f"it takes a norm of order {order} of {x.dtype}")
    return _sum(x.apply("abs"), axes) if order == 1 else _sum(x * x, axes).apply("sqrt")


def _log_sum_exp(x: Computed, axes: Iterable[int]) -> Computed:
    largest = np.finfo(np.float32).max  # an infinite shift would give NaN
    shift = reduce("maximum", x, axes).apply("maximum", -largest).apply("minimum", largest)
    return _sum((x - shift).apply("exp"), axes).apply("log") + shift


def _without_axes(call: Call, result: Computed, axes: Iterable[int]) -> Computed:
    """Drop the reduced axes, unless the node's `keepdims` keeps them."""
    if call.get("keepdims", 1):
        return result
    return result.moved(result.ids.squeeze(tuple({axis % result.ndim for axis in axes})))


def _reducing(function: Callable[[Computed, Any], Computed]) -> Entry:
    """Make the entry of a Reduce operator from a function of a tensor and its axes."""

    def entry(call: Call, x: Computed, given: Tensor | None = None) -> Computed:
        axes = call.integers("axes", given, [])
        if not axes and not call.get("noop_with_empty_axes"):
            axes = range(x.ndim)
        return _without_axes(call, function(x, axes), axes)

    return entry


def _finding_index(operation: str) -> Entry:
    """Make the entry of ArgMax or ArgMin: the first or last position that holds the extreme."""

    def entry(call: Call, x: Computed) -> Computed:
        axis, last = axis_of(call.get("axis", 0), x.ndim), call.get("select_last_index")
        places = np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis))
        extreme = reduce(operation, x, [axis])
        found = choose(equal(call, x, extreme), places, 0 if last else len(places))
        index = reduce("maximum" if last else "minimum", found, [axis])
        index = choose(index < len(places), index, 0)  # no position holds an extreme of NaN
        return _without_axes(call, Computed(call.trace, index.ids, np.dtype(np.int64)), [axis])

    return entry


def _cumulative_sum(call: Call, x: Computed, axis: Tensor) -> Computed:
    """Record a CumSum as a separate sum for each result, with zeros for the terms it lacks."""
    (along,) = call.integers("axis", axis)
    ids = np.moveaxis(x.ids, along, 0)
    call.trace.afford([len(ids), *ids.shape])
    counted = np.tri(len(ids), k=-call.get("exclusive", 0), dtype=bool)  # (result, term)
    counted = counted if call.get("reverse") else counted.T
    terms = np.where(counted.reshape(counted.shape + (1,) * (x.ndim - 1)), ids[:, None], 0)
    return x.moved(np.moveaxis(call.trace.reduce("add", x.moved(terms)).ids, 0, along))


def _shifted_scores(call: Call, x: Computed) -> tuple[Computed, Any]:
    """Give the scores less their maximum, and a softmax's axes: several before opset 13."""
    axis = axis_of(call.get("axis", -1 if call.opset >= 13 else 1), x.ndim)
    axes = [axis] if call.opset >= 13 else range(axis, x.ndim)
    return x - reduce("maximum", x, axes), axes


def _softmax(call: Call, x: Computed) -> Computed:
    shifted, axes = _shifted_scores(call, x)
    odds = shifted.apply("exp")
    return odds * (1 / _sum(odds, axes))


def _log_softmax(call: Call, x: Computed) -> Computed:
    shifted, axes = _shifted_scores(call, x)
    return shifted - _sum(shifted.apply("exp"), axes).apply("log")


def _inverse_rms(call: Call, x: Computed, axes: Iterable[int]) -> Computed:
    return 1 / (_mean(x * x, axes) + float(call.get("epsilon", 1e-5))).apply("sqrt")


def _standardised(call: Call, x: Computed, axes: Iterable[int]) -> tuple[Computed, ...]:
    """Give x at mean 0 and variance 1, its mean, and the inverse of its standard deviation."""
    mean = _mean(x, axes)
    centred = x - mean
    inverse = _inverse_rms(call, centred, axes)
    return centred * inverse, mean, inverse


def _last_axes(call: Call, x: Tensor) -> range:
    return range(axis_of(call.get("axis", -1), x.ndim), x.ndim)


def _by_channel(parameter: Tensor, x: Tensor) -> Tensor:
    """Reshape a parameter to broadcast against x from axis 1, the channels, on."""
    return parameter.reshape(parameter.shape + (1,) * (x.ndim - 1 - parameter.ndim))


def _layer_norm(call: Call, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Any:
    y, *statistics = _standardised(call, call.computed(x), _last_axes(call, x))
    return y * scale if bias is None else y * scale + bias, *statistics


def _rms_norm(call: Call, x: Tensor, scale: Tensor) -> Any:
    return x * _inverse_rms(call, call.computed(x), _last_axes(call, x)) * scale


def _group_norm(call: Call, x: Tensor, scale: Tensor, bias: Tensor) -> Computed:
    """Normalise each group of channels, or each channel. Before opset 21 a group shares a scale."""
    grouped = call.computed(x).reshape([x.shape[0], call.get("num_groups", x.shape[1]), -1])
    y = _standardised(call, grouped, [2])[0].reshape([x.shape[0], scale.size, -1])
    return (y * _by_channel(scale, y) + _by_channel(bias, y)).reshape(x.shape)


def _batch_norm(call: Call, x: Tensor, scale: Any, bias: Any, mean: Any, variance: Any) -> Any:
    if call.get("training_mode") or sum(bool(each.name) for each in call.node.outputs) > 1:
        raise ValueError("it is in training mode")
    squares = variance + np.float32(call.get("epsilon", 1e-5))
    factor = scale / (squares.apply("sqrt") if isinstance(squares, Computed) else np.sqrt(squares))
    return x * _by_channel(factor, x) + _by_channel(bias - mean * factor, x)


def _lp_norm(call: Call, x: Computed) -> Computed:
    norm = _norm(x, [call.get("axis", -1)], call.get("p", 2))
    return choose(equal(call, norm, 0), 0, x / norm)


def _mean_variance_norm(call: Call, x: Computed) -> Computed:
    axes = call.get("axes", [0, 2, 3])
    centred = x - _mean(x, axes)
    return centred / _mean(centred * centred, axes).apply("sqrt").apply("maximum", 1e-30)


REDUCTIONS: dict[str, Entry] = {
    "ReduceSum": _reducing(_sum),
    "ReduceMean": _reducing(_mean),
    "ReduceProd": _reducing(lambda x, axes: reduce("multiply", x, axes)),
    "ReduceMax": _reducing(lambda x, axes: reduce("maximum", x, axes)),
    "ReduceMin": _reducing(lambda x, axes: reduce("minimum", x, axes)),
    "ReduceSumSquare": _reducing(lambda x, axes: _sum(x * x, axes)),
    "ReduceL1": _reducing(lambda x, axes: _norm(x, axes, 1)),
    "ReduceL2": _reducing(lambda x, axes: _norm(x, axes, 2)),
    "ReduceLogSum": _reducing(lambda x, axes: _sum(x, axes).apply("log")),
    "ReduceLogSumExp": _reducing(_log_sum_exp),
    "ArgMax": _finding_index("maximum"),
    "ArgMin": _finding_index("minimum"),
    "CumSum": _cumulative_sum,
    "GlobalAveragePool": lambda call, x: _mean(x, range(2, x.ndim)),
    "GlobalMaxPool": lambda call, x: reduce("maximum", x, range(2, x.ndim)),
    "GlobalLpPool": lambda call, x: _norm(x, range(2, x.ndim), call.get("p", 2)),
    "Softmax": _softmax,
    "LogSoftmax": _log_softmax,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _rms_norm,
    **dict.fromkeys(["GroupNormalization", "InstanceNormalization"], _group_norm),
    "BatchNormalization": _batch_norm,
    "LpNormalization": _lp_norm,
    "MeanVarianceNormalization": _mean_variance_norm,
}
