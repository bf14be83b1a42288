"""Runs the operators that only move or index numbers. On ids, most cost a frame nothing."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from seqkern._adapter_api import Array
from seqkern.convert._onnx_constants import result_size
from seqkern.onnx._options import evaluate_node
from seqkern.onnx._plan.calls import Call, Entry, axis_of, constant
from seqkern.onnx._plan.trace import Computed, Tensor

# ONNX Runtime takes these ends of a slice to mean "to the last", in either direction.
_OPEN_ENDS = 2**31 - 1, 2**63 - 1


def _moving(move: Entry, data: Sequence[int] | None = (0,)) -> Entry:
    """Make an entry of a function on arrays, which is given ids if any moved input is computed.

    `data` lists the positions of the inputs that it moves, or is None for all of them.
    """

    def entry(call: Call, *inputs: Any) -> Any:
        arrays, sample = list(inputs), None
        moved = [i for i, each in enumerate(inputs) if each is not None and i in (data or [i])]
        for i, each in enumerate(inputs):
            if isinstance(each, Computed):
                sample = each if i in moved else constant(each, "indices or sizes")
        if not isinstance(sample, Computed):
            return move(call, *arrays)
        for i in moved:
            arrays[i] = call.trace.ids_of(inputs[i])
        result = move(call, *arrays)
        if isinstance(result, tuple | list):
            return type(result)(map(sample.moved, result))
        return sample.moved(result)

    return entry


def _reshape(call: Call, x: Array, shape: Array | None = None) -> Array:
    sizes = call.integers("shape", shape)
    if not call.get("allowzero"):
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    return x.reshape(sizes)


def _flatten(call: Call, x: Array) -> Array:
    axis = call.get("axis", 1)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _squeeze(call: Call, x: Array, axes: Array | None = None) -> Array:
    return x.squeeze(tuple(set(call.integers("axes", axes, ()))) or None)


def _slice(call: Call, x: Array, *bounds: Array | None) -> Array:
    names, given = ("starts", "ends", "axes", "steps"), [*bounds, None, None, None, None]
    starts, ends, axes, steps = map(call.integers, names, given)
    cuts = [slice(None)] * x.ndim
    for i, (start, end) in enumerate(zip(starts, ends, strict=True)):
        axis, step = axes[i] if axes else i, steps[i] if steps else 1
        cuts[axis] = slice(max(start, -x.shape[axis]), None if end in _OPEN_ENDS else end, step)
    return x[tuple(cuts)]


def _take(call: Call, x: Array, indices: Array) -> Any:
    axis = axis_of(call.get("axis", 0), x.ndim)
    call.trace.afford(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])
    return x.take(indices, axis)


def _gather(call: Call, x: Tensor, indices: Tensor) -> Any:
    """Record a Gather. Computed indices into a stored array are a lookup; stored ones only move."""
    if isinstance(x, Computed) or not isinstance(indices, Computed):
        return _moving(_take)(call, x, indices)
    axis, trace = axis_of(call.get("axis", 0), x.ndim), call.trace
    complaint = f"an index of {trace.node_name!r} is out of range for {x.shape[axis]} rows"
    ids = trace.look_up(indices.ids, trace.table_of(x, axis), complaint)
    ids, own = (
        ids.reshape(indices.shape + x.shape[:axis] + x.shape[axis + 1 :]),
        range(indices.ndim),
    )
    return Computed(trace, np.moveaxis(ids, own, [axis + each for each in own]), x.dtype)


def _concat(call: Call, *parts: Array) -> Array:
    call.trace.afford([sum(part.size for part in parts)])
    if call.get("new_axis"):
        return np.stack(parts, call.get("axis"))
    return np.concatenate(parts, call.get("axis", 1))


def _cut(x: Array, sizes: Sequence[int], axis: int) -> list[Array]:
    """Split an axis into pieces of those sizes."""
    if sum(sizes) != x.shape[axis] or min(sizes, default=0) < 0:
        raise ValueError(f"it cannot split {x.shape[axis]} into {sizes}")
    before, ends = (slice(None),) * axis_of(axis, x.ndim), np.cumsum(sizes).tolist()
    return [x[*before, end - size : end] for size, end in zip(sizes, ends, strict=True)]


def _sizes_of_pieces(total: int, each: int) -> list[int]:
    return [min(each, total - first) for first in range(0, total, each)]


def _split(call: Call, x: Array, split: Array | None = None) -> tuple[Array, ...]:
    axis, count = call.get("axis", 0), len(call.node.outputs)
    sizes = call.integers("split", split)
    if not sizes:
        sizes = _sizes_of_pieces(x.shape[axis], -(-x.shape[axis] // count) or 1)
        sizes += [0] * (count - len(sizes))
    return tuple(_cut(x, sizes, axis))


def _split_to_sequence(call: Call, x: Array, split: Array | None = None) -> list[Array]:
    axis, sizes = call.get("axis", 0), call.integers("split", split, [1])
    call.trace.spend([x.shape[axis], 16])  # a piece costs as much as that many numbers
    if split is None or split.ndim == 0:
        sizes = _sizes_of_pieces(x.shape[axis], sizes[0])
    pieces = _cut(x, sizes, axis)
    return (
        [p.squeeze(axis) for p in pieces]
        if split is None and not call.get("keepdims", 1)
        else pieces
    )


def _pad(call: Call, x: Array, pads: Any = None, value: Any = None, axes: Any = None) -> Any:
    """Pad each axis before and after, or crop it where a pad is negative."""
    widths, mode = np.zeros((x.ndim, 2), np.int64), call.get("mode", "constant")
    counts = np.reshape(call.integers("pads", pads), (2, -1)).T
    widths[call.integers("axes", axes, slice(None))] = counts
    pairs = list(zip(x.shape, widths.tolist(), strict=True))
    call.trace.afford([size + before + after for size, (before, after) in pairs])
    if any(size + before + after < 0 for size, (before, after) in pairs):
        raise ValueError("it crops more than there is")
    crop = tuple(slice(max(-before, 0), min(after, 0) or None) for _, (before, after) in pairs)
    if mode in ("edge", "reflect", "wrap"):
        return np.pad(x[crop], widths.clip(0), mode)
    _refuse_unless(call, "mode", "constant")
    call.trace.afford([size + max(before, 0) + max(after, 0) for size, (before, after) in pairs])
    filler = 0 if value is None else value.reshape(())
    return np.pad(x, widths.clip(0), constant_values=filler)[crop]


def _pad_with_value(call: Call, x: Tensor, *others: Any) -> Any:
    """Record a Pad, whose filler is an input, or in earlier opsets an attribute."""
    if "value" in call.attributes:
        others = None, np.array(call.get("value"), x.dtype)
    return _moving(_pad, data=(0, 2))(call, x, *others)


def _expand(call: Call, x: Array, shape: Array) -> Array:
    sizes = np.broadcast_shapes(x.shape, tuple(call.integers("shape", shape)))
    call.trace.afford(sizes)
    return np.broadcast_to(x, sizes)


def _tile(call: Call, x: Array, repeats: Array) -> Array:
    counts = call.integers("repeats", repeats)
    call.trace.afford([size * count for size, count in zip(x.shape, counts, strict=True)])
    return np.tile(x, counts)


def _scatter_nd(call: Call, x: Array, indices: Array, updates: Array) -> Array:
    _refuse_unless(call, "reduction", "none")
    result = x.copy()
    result[*np.moveaxis(indices, -1, 0)] = updates
    return result


def _scatter_or_add(call: Call, x: Tensor, indices: Tensor, updates: Tensor) -> Any:
    """Record a ScatterND: a move, or a sum of each place's updates if its reduction is "add"."""
    if call.get("reduction") != "add":
        return _moving(_scatter_nd, data=(0, 2))(call, x, indices, updates)
    places = np.arange(x.size).reshape(x.shape)
    call.trace.afford([indices.size // indices.shape[-1], *x.shape[indices.shape[-1] :]])
    targets = places[*np.moveaxis(constant(indices, "indices"), -1, 0)].ravel()
    order = np.argsort(targets, kind="stable")
    # Term 0 of each result is x, and term k its update number k.
    turns = 1 + np.arange(len(order)) - np.searchsorted(targets[order], targets[order])
    call.trace.afford([count := 1 + turns.max(initial=0), x.size])
    terms = np.zeros((count, x.size), np.int64)
    terms[0] = call.trace.ids_of(x).ravel()
    terms[turns, targets[order]] = call.trace.ids_of(updates).ravel()[order]
    return call.trace.reduce("add", Computed(call.trace, terms, x.dtype)).reshape(x.shape)


def _refuse_unless(call: Call, name: str, planned: str) -> None:
    """Raise unless an attribute is absent or has the one value that plans support."""
    if (given := call.get(name, planned)) != planned:
        raise ValueError(f"its {name} is {given!r}, and only {planned!r} is planned")


def _by_runtime(call: Call, *inputs: Array | None, data: Sequence[int]) -> Array:
    """Have ONNX Runtime move the ids, as floats, which all its kernels take."""
    _refuse_unless(call, "reduction", "none")
    call.trace.count_evaluation()
    call.trace.afford([result_size(call.node, inputs)])
    arrays = [each.astype(np.float32) if i in data else each for i, each in enumerate(inputs)]  # type: ignore[union-attr]
    return evaluate_node(call.node, arrays)[0].astype(np.int64)


def moved_by_runtime(*data: int) -> Entry:
    """Make the entry of a rare operator, whose inputs at those positions ONNX Runtime moves."""
    return _moving(functools.partial(_by_runtime, data=data), data)


def _dropout(call: Call, x: Tensor, _ratio: Any = None, training: Any = None) -> Any:
    if training is not None and constant(training, "mode").any():
        raise ValueError("it is random")
    return x, np.broadcast_to(True, x.shape)


def _sequence_insert(call: Call, items: list[Tensor], x: Tensor, place: Any = None) -> Any:
    (index,) = call.integers("position", place, [len(items)])
    call.trace.spend([len(items)])
    return [*items[:index], x, *items[index:]]


def _sequence_erase(call: Call, items: list[Tensor], place: Any = None) -> Any:
    rest = items.copy()
    del rest[call.integers("position", place, [-1])[0]]
    return rest


def _constant_of_shape(call: Call, shape: Tensor) -> Array:
    sizes, value = call.integers("shape", shape), call.get("value")
    call.trace.afford(sizes)
    return np.broadcast_to(value.numpy().reshape(()) if value else np.float32(0), sizes)


# These entries serve stored inputs too, whereas COMPUTED_MOVES needs a computed one.
MOVES: dict[str, Entry] = {
    "Identity": lambda call, x: x,
    "Dropout": _dropout,
    "Shape": lambda call, x: np.array(x.shape[call.get("start") : call.get("end")], np.int64),
    "Size": lambda call, x: np.array(x.size, np.int64),
    "ConstantOfShape": _constant_of_shape,
    "Reshape": _moving(_reshape),
    "Flatten": _moving(_flatten),
    "Squeeze": _moving(_squeeze),
    "Unsqueeze": _moving(lambda call, x, axes=None: np.expand_dims(x, call.integers("axes", axes))),
    "Transpose": _moving(lambda call, x: x.transpose(call.get("perm"))),
    "Slice": _moving(_slice),
    "Gather": _gather,
    "Concat": _moving(_concat, data=None),
    "Split": _moving(_split),
    "Pad": _pad_with_value,
    "Expand": _moving(_expand),
    "Tile": _moving(_tile),
    "SplitToSequence": _moving(_split_to_sequence),
    "ConcatFromSequence": lambda call, items: _moving(_concat, data=None)(call, *items),
    "SequenceEmpty": lambda call: [],
    "SequenceConstruct": lambda call, *items: list(items),
    "SequenceAt": lambda call, items, place: items[call.integers("position", place)[0]],
    "SequenceLength": lambda call, items: np.array(len(items), np.int64),
    "SequenceInsert": _sequence_insert,
    "SequenceErase": _sequence_erase,
}
COMPUTED_MOVES: dict[str, Entry] = {
    "ScatterND": _scatter_or_add,
    **dict.fromkeys(["Scatter", "ScatterElements"], moved_by_runtime(0, 2)),
    **dict.fromkeys(
        [
            *("GatherElements", "GatherND", "Compress", "ReverseSequence", "Trilu"),
            *("DepthToSpace", "SpaceToDepth", "CenterCropPad"),
        ],
        moved_by_runtime(0),
    ),
}
