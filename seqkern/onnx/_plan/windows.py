"""Records convolutions and pooling, in any number of dimensions, as windows of ids."""

import math
from typing import Any, NamedTuple

import numpy as np

from seqkern._adapter_api import Array
from seqkern.onnx._plan.arithmetic import power
from seqkern.onnx._plan.calls import Call, Entry
from seqkern.onnx._plan.dense import multiply
from seqkern.onnx._plan.trace import Computed, Tensor

# In place of an index: padding, and what lies beyond it, where a last window may reach.
_PADDING, _BEYOND = -1, -2


class _Axis(NamedTuple):
    """One spatial axis: the input's size, the kernel along it, and the padding at each end."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1


def _axes_of(call: Call, sizes: tuple[int, ...], kernel: tuple[int, ...]) -> list[_Axis]:
    rank = len(sizes)
    strides, dilations = (call.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads = (call.get("auto_pad", "NOTSET") in ("NOTSET", "") and call.get("pads")) or [0] * 2 * rank
    if not rank or min(*kernel, *strides, *dilations) < 1:
        raise ValueError("its kernel, strides or dilations are not positive")
    parts = sizes, kernel, strides, dilations, pads[:rank], pads[rank:]
    return [_Axis(*each) for each in zip(*parts, strict=True)]


def _padded_by(call: Call, axis: _Axis, total: int) -> _Axis:
    """Split padding between an axis's ends. An odd one goes last only for SAME_UPPER."""
    before = total // 2 if call.get("auto_pad") == "SAME_UPPER" else total - total // 2
    return axis._replace(before=before, after=total - before)


def _pads_to_same(call: Call) -> bool:
    return call.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER")


def _window_indices(call: Call, axis: _Axis) -> Array:
    """Give the input that each tap of each window meets, as (windows, taps)."""
    if _pads_to_same(call):
        covered = (-(-axis.size // axis.stride) - 1) * axis.stride + axis.span
        axis = _padded_by(call, axis, max(0, covered - axis.size))
    room = axis.before + axis.size + axis.after - axis.span
    count = room // axis.stride + 1
    # A window that is not whole must still begin before the padding at the end.
    if call.get("ceil_mode") and room % axis.stride:
        count += count * axis.stride < axis.before + axis.size
    if count < 1:
        raise ValueError("its kernel is larger than its input")
    call.trace.afford([count, axis.taps])
    starts = np.arange(count) * axis.stride - axis.before
    places = starts[:, None] + np.arange(axis.taps) * axis.dilation
    outside = np.where(places < axis.size + axis.after, _PADDING, _BEYOND)
    return np.where((places >= 0) & (places < axis.size), places, outside)


def _windows(call: Call, ids: Array, indices: list[Array]) -> Array:
    """Cut the last axes of ids into windows, as (..., *windows, all taps).

    `indices` has a (windows, taps) array for each axis. _PADDING and _BEYOND pass into the result.
    """
    rank = len(indices)
    call.trace.afford([*ids.shape[:-rank], *(each.size for each in indices)])
    grids = [
        each.reshape([*np.where(own, len(each), 1), *np.where(own, each.shape[1], 1)])
        for each, own in zip(indices, np.eye(rank, dtype=bool), strict=True)
    ]
    key: Any = ..., *(grid.clip(0) for grid in grids)
    taken, mark = ids[key], np.array(0)
    for grid in grids:
        mark = np.minimum(mark, grid)
    return np.where(mark < 0, mark, taken).reshape(*taken.shape[:-rank], -1)


def _convolve(
    call: Call, x: Tensor, indices: list[Array], w: Tensor, bias: Tensor | None
) -> Computed:
    """Multiply windows by filters of shape (outputs, channels in a group, *kernel)."""
    groups, (batch, channels, *_), outputs = call.get("group", 1), x.shape, w.shape[0]
    if w.shape[1] * groups != channels or outputs % groups:
        raise ValueError(f"its filters {w.shape} do not fit {channels} channels in {groups} groups")
    windows = _windows(call, call.trace.ids_of(x), indices).clip(0)
    sizes = windows.shape[2:-1]
    windows = windows.reshape(batch, groups, channels // groups, math.prod(sizes), -1)
    left = windows.transpose(1, 0, 3, 2, 4).reshape(groups, batch * math.prod(sizes), -1)
    right = w.reshape([groups, outputs // groups, -1])
    if not (used := left.any(axis=(0, 1))).all():  # some taps only ever meet padding
        left, right = left[:, :, used], right[:, :, used]
    if channels == 1:  # a filter bank's quiet bands would drown in the rounding of its loud ones
        call.trace.coarsest = "full"
    stored_bias = bias.reshape(right.shape[:2]) if isinstance(bias, np.ndarray) else None
    y = multiply(Computed(call.trace, left, x.dtype), right, stored_bias)
    y = y.reshape([groups, batch, -1, outputs // groups]).transpose((1, 0, 3, 2))
    return _plus_bias(y.reshape([batch, outputs, *sizes]), bias if stored_bias is None else None)


def _plus_bias(y: Computed, bias: Tensor | None) -> Computed:
    return y if bias is None else y + bias.reshape([y.shape[1], *[1] * (y.ndim - 2)])


def _conv(call: Call, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Computed:
    axes = _axes_of(call, x.shape[2:], w.shape[2:])
    return _convolve(call, x, [_window_indices(call, axis) for axis in axes], w, bias)


def _source_indices(call: Call, axis: _Axis, extra: int, wanted: int | None) -> Array:
    """Give the input that reaches each output of a transposed convolution, as (outputs, taps)."""
    whole = (axis.size - 1) * axis.stride + axis.span + extra
    if wanted is None and _pads_to_same(call):
        wanted = min(whole, axis.size * axis.stride)
    if wanted is not None:
        axis = _padded_by(call, axis, max(0, whole - wanted))
    count = whole - axis.before - axis.after if wanted is None else wanted
    if count < 1:
        raise ValueError("its padding leaves no output")
    call.trace.afford([count, axis.taps])
    offsets = np.arange(count)[:, None] + axis.before - np.arange(axis.taps) * axis.dilation
    places, between = np.divmod(offsets, axis.stride)
    return np.where((between == 0) & (places >= 0) & (places < axis.size), places, _PADDING)


def _conv_transpose(call: Call, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Computed:
    axes, groups = _axes_of(call, x.shape[2:], w.shape[2:]), call.get("group", 1)
    extras = call.get("output_padding") or [0] * len(axes)
    wanted = (call.get("output_shape") or [None] * len(axes))[-len(axes) :]
    indices = [_source_indices(call, *each) for each in zip(axes, extras, wanted, strict=True)]
    (batch, channels, *_), outputs = x.shape, groups * w.shape[1]
    filters = w.reshape([groups, channels // groups, w.shape[1], -1])
    if all(axis.stride == 1 for axis in axes):
        filters = filters.transpose((0, 2, 1, 3)).reshape([outputs, -1, *w.shape[2:]])
        return _convolve(call, x, indices, filters, bias)
    # With strides, most of a window would be zeros. So each input meets every tap, and then the
    # products that land on one output are added.
    left = call.computed(x).reshape([batch, groups, channels // groups, -1]).transpose((1, 0, 3, 2))
    right = filters.transpose((0, 3, 2, 1)).reshape([groups, -1, channels // groups])
    products = multiply(left.reshape([groups, -1, channels // groups]), right).ids
    products = products.reshape(groups, batch, -1, filters.shape[3], w.shape[1])
    products = products.transpose(1, 0, 4, 2, 3).reshape(batch, outputs, -1)
    return _plus_bias(_overlap_add(call, products, axes, indices), bias)


def _overlap_add(call: Call, parts: Array, axes: list[_Axis], indices: list[Array]) -> Computed:
    """Sum the parts that land on each output. They are ids by (batch, channel, input, tap)."""
    pairs = []  # on each axis, the few (input, tap) that reach each output, as one index
    for axis, sources in zip(axes, indices, strict=True):
        own = np.where(sources < 0, _PADDING, sources * axis.taps + np.arange(axis.taps))
        pairs.append(np.sort(own)[:, -max(1, (own >= 0).sum(1).max()) :])
    leading, rank = parts.shape[:2], len(axes)
    parts = parts.reshape(*leading, *(axis.size for axis in axes), *(axis.taps for axis in axes))
    parts = parts.transpose(0, 1, *(2 + each for i in range(rank) for each in (i, rank + i)))
    parts = parts.reshape(*leading, *(axis.size * axis.taps for axis in axes))
    terms = np.moveaxis(_windows(call, parts, pairs).clip(0), -1, 0)
    return call.trace.reduce("add", Computed(call.trace, terms))


def _col2im(call: Call, x: Computed, image: Tensor, block: Tensor) -> Computed:
    sizes, kernel = tuple(call.integers("image", image)), tuple(call.integers("block", block))
    axes, indices = [], []
    for axis in _axes_of(call, sizes, kernel):
        axes.append(blocks := axis._replace(size=len(_window_indices(call, axis))))
        covered = (blocks.size - 1) * axis.stride + axis.span - axis.before - axis.after
        indices.append(_source_indices(call, blocks, axis.size - covered, None))
    parts = x.ids.reshape(x.shape[0], -1, math.prod(kernel), x.shape[2]).swapaxes(2, 3)
    return x.moved(_overlap_add(call, parts, axes, indices).ids)


def _pooled_terms(call: Call, x: Computed) -> Array:
    """Give the ids in each pooling window, with the taps on the first axis."""
    axes = _axes_of(call, x.shape[2:], tuple(call.get("kernel_shape")))
    indices = [_window_indices(call, axis) for axis in axes]
    return np.moveaxis(_windows(call, x.ids, indices), -1, 0)


def _max_pool(call: Call, x: Computed) -> Computed:
    terms = _pooled_terms(call, x)
    if ((real := terms.max(0)) < 0).any():
        raise ValueError("one of its windows holds only padding")
    return call.trace.reduce("maximum", x.moved(np.where(terms < 0, real, terms)))


def _average_pool(call: Call, x: Computed) -> Computed:
    terms = _pooled_terms(call, x)
    counts = (terms >= (_PADDING if call.get("count_include_pad") else 0)).sum(0)
    return call.trace.reduce("add", x.moved(terms.clip(0))) / np.asarray(counts).clip(1)


def _lp_pool(call: Call, x: Computed) -> Computed:
    order = call.get("p", 2)
    terms = _pooled_terms(call, power(call, x.apply("abs"), order))
    return power(call, call.trace.reduce("add", x.moved(terms.clip(0))), 1 / order)


def _local_response_norm(call: Call, x: Computed) -> Computed:
    size = call.get("size")
    indices = _window_indices(call, _Axis(x.shape[1], size, 1, 1, (size - 1) // 2, size // 2))
    windows = _windows(call, np.moveaxis((x * x).ids, 1, -1), [indices]).clip(0)
    sums = call.trace.reduce("add", x.moved(np.moveaxis(windows, (-1, -2), (0, 2))))
    scale = sums * (call.get("alpha", 1e-4) / size) + call.get("bias", 1)
    return x * power(call, scale, -call.get("beta", 0.75))


WINDOWS: dict[str, Entry] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Col2Im": _col2im,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "LpPool": _lp_pool,
    "LRN": _local_response_norm,
}
