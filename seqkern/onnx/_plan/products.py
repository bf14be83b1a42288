"""Records matrix products in all their spellings, and Fourier transforms as products."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from seqkern.onnx._plan.calls import Call, Entry, axis_of, constant
from seqkern.onnx._plan.dense import multiply
from seqkern.onnx._plan.reductions import reduce
from seqkern.onnx._plan.trace import Computed, Tensor


class _Labelled(NamedTuple):
    """A tensor with a label for each axis, as in Einstein's notation."""

    tensor: Tensor
    labels: list[Hashable]

    def arranged(self, *parts: Sequence[Hashable]) -> Any:
        """Transpose and reshape the tensor, to one axis for each list of labels."""
        order = [[self.labels.index(label) for label in part] for part in parts]
        sizes = [math.prod(self.tensor.shape[axis] for axis in axes) for axes in order]
        return self.tensor.transpose([axis for axes in order for axis in axes]).reshape(sizes)


def _simplified(call: Call, operand: _Labelled, needed: set[Hashable]) -> _Labelled:
    """Drop axes of size 1, take the diagonals of repeated labels, and sum what nothing needs."""
    x, labels = operand
    labels = [label for label, size in zip(labels, x.shape, strict=True) if size != 1]
    x, distinct = x.reshape([size for size in x.shape if size != 1]), list(dict.fromkeys(labels))
    if len(distinct) < len(labels):
        grid = np.indices([x.shape[labels.index(label)] for label in distinct], sparse=True)
        x, labels = x[tuple(grid[distinct.index(label)] for label in labels)], distinct
    if summed := [axis for axis, label in enumerate(labels) if label not in needed]:
        return _simplified(call, _Labelled(reduce("add", call.computed(x), summed), labels), needed)
    return _Labelled(x, labels)


def _contract(call: Call, operands: list[_Labelled], result: list[Hashable]) -> Computed:
    """Multiply operands from the left, summing over each label once nothing else has it."""
    sizes: dict[Hashable, int] = {}
    for x, labels in operands:
        for label, size in zip(labels, x.shape, strict=True):
            if sizes.get(label, 1) not in (1, size) and size != 1:
                raise ValueError(f"its operands' sizes {sizes[label]} and {size} do not match")
            sizes[label] = sizes.get(label, 1) if size == 1 else size
    operands = [_simplified(call, each, set(sizes)) for each in operands]
    a = operands.pop(0)
    while operands:
        b = operands.pop(0)
        needed = {*result, *(label for each in operands for label in each.labels)}
        a, b = (
            _simplified(call, a, needed | {*b.labels}),
            _simplified(call, b, needed | {*a.labels}),
        )
        if not isinstance(a.tensor, Computed):
            a, b = b, a
        groups = [label for label in a.labels if label in b.labels and label in needed]
        summed = [label for label in a.labels if label in b.labels and label not in needed]
        rows = [label for label in a.labels if label not in b.labels]
        made = [label for label in b.labels if label not in a.labels]
        left, right = a.arranged(groups, rows, summed), b.arranged(groups, made, summed)
        labels = groups + rows + made
        product = multiply(call.computed(left), right)
        a = _Labelled(product.reshape([sizes[label] for label in labels]), labels)
    a = _simplified(call, a, set(result))
    y = a.arranged(*([label] if label in a.labels else [] for label in result))
    return call.computed(y)


def _leading_labels(count: int) -> list[Hashable]:
    """Make labels for batch axes, which broadcast from the right."""
    return list(range(-count, 0))


def _matmul(call: Call, a: Tensor, b: Tensor) -> Computed:
    """Multiply as MatMul does, with the transposes and the scale of Gemm and FusedMatMul."""
    if call.get("transBatchA") or call.get("transBatchB"):
        raise ValueError("it transposes its batch axes")
    operands = []
    for x, own, flips in (a, "mk", call.get("transA")), (b, "kn", call.get("transB")):
        labels = [*_leading_labels(x.ndim - 2), *(own[::-1] if flips else own)]
        operands.append(_Labelled(x, labels if x.ndim > 1 else ["k"]))
    if len({x.shape[labels.index("k")] for x, labels in operands}) > 1:
        raise ValueError(f"it cannot multiply {a.shape} by {b.shape}")
    result = [*_leading_labels(max(a.ndim, b.ndim) - 2), *"m" * (a.ndim > 1), *"n" * (b.ndim > 1)]
    y = _contract(call, operands, result)
    return y if call.get("alpha", 1) == 1 else y * call.get("alpha")


def _gemm(call: Call, a: Tensor, b: Tensor, c: Tensor | None = None) -> Computed:
    y, beta = _matmul(call, a, b), np.float32(call.get("beta", 1))
    return y if c is None or beta == 0 else y + (c if beta == 1 else c * beta)


def _einsum(call: Call, *inputs: Tensor) -> Computed:
    def labels_of(term: str, leading: int) -> list[Hashable]:
        before, dots, after = term.partition("...")
        return [*before, *_leading_labels(leading if dots else 0), *after]

    left, arrow, right = call.get("equation").replace(" ", "").partition("->")
    terms = left.split(",")
    leading = [x.ndim - len(term.replace("...", "")) for x, term in zip(inputs, terms, strict=True)]
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    operands = list(map(_Labelled, inputs, map(labels_of, terms, leading)))
    return _contract(call, operands, labels_of(right, max(leading)))


def _fourier(call: Call, x: Computed, length: int, window: Any = 1) -> Computed:
    """Transform (..., samples, parts) to (..., bins, parts), as a product with stored sinusoids.

    A real number has one part and a complex one two.
    """
    is_inverse, is_half = call.get("inverse"), call.get("onesided", call.node.op_type == "STFT")
    half = length // 2 + 1
    x = x[..., : half if is_half and is_inverse else length, :]
    bins, (samples, parts) = half if is_half and not is_inverse else length, x.shape[-2:]
    call.trace.spend([bins, 2, samples, parts])
    turns = np.outer(np.arange(bins), np.arange(samples)) % length / length
    waves = np.exp(2j * np.pi * turns) / length if is_inverse else np.exp(-2j * np.pi * turns)
    waves = (waves * window)[:, :, None] * np.array([1, 1j])[:parts]
    if is_half and is_inverse:  # most bins stand for their mirror images too, and the sum is real
        mirrored = 2 * np.arange(samples) % length != 0
        weight = (waves.real * (1 + mirrored[:, None]))[:, None]
    else:
        weight = np.stack([waves.real, waves.imag], 1)
    matrix = weight.astype(np.float32).reshape(1, -1, samples * parts)
    y = multiply(x.reshape([1, -1, samples * parts]), matrix)
    return y.reshape([*x.shape[:-2], bins, -1])


def _dft(call: Call, x: Computed, length: Any = None, axis: Any = None) -> Computed:
    along = call.get("axis", 1) if call.opset < 20 else call.integers("axis", axis, [-2])[0]
    along = axis_of(along, x.ndim)
    given_half = call.get("inverse") and call.get("onesided")
    usual = 2 * x.shape[along] - 2 if given_half else x.shape[along]
    (size,) = call.integers("length", length, [usual])
    y = _fourier(call, x.moved(np.moveaxis(x.ids, along, -2)), size)
    return y.moved(np.moveaxis(y.ids, -2, along))


def _stft(call: Call, x: Computed, step: Tensor, window: Any = None, length: Any = None) -> Any:
    window = 1 if window is None else constant(window, "window")
    (hop,), (size,) = (
        call.integers("step", step),
        call.integers("length", length, [np.size(window)]),
    )
    frames = sliding_window_view(x.ids.reshape(*x.shape[:2], -1), size, axis=1)[:, ::hop]
    call.trace.afford(frames.shape)
    return _fourier(call, x.moved(frames.swapaxes(2, 3)), size, window)


PRODUCTS: dict[str, Entry] = {
    **dict.fromkeys(["MatMul", "com.microsoft.FusedMatMul"], _matmul),
    "Gemm": _gemm,
    "Einsum": _einsum,
    "DFT": _dft,
    "STFT": _stft,
}
