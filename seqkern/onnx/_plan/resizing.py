"""Records Resize and Upsample, as the nearest input or a weighted sum of two along each axis."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from seqkern._adapter_api import Array
from seqkern.onnx._plan.calls import Call, Entry, constant
from seqkern.onnx._plan.moves import moved_by_runtime
from seqkern.onnx._plan.trace import FLOAT, Computed

# Where output i lies among the inputs, given the scale and the two sizes.
_COORDINATES: dict[str, Callable[[Array, float, int, int], Any]] = {
    "half_pixel": lambda i, scale, old, new: (i + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda i, scale, old, new: ((i + 0.5) / scale - 0.5) * (new > 1),
    "align_corners": lambda i, scale, old, new: i * (old - 1) / max(new - 1, 1),
    "asymmetric": lambda i, scale, old, new: i / scale,
}


def _resize(call: Call, x: Computed, *others: Any) -> Any:
    way = call.get(
        "coordinate_transformation_mode", "half_pixel" if call.opset > 10 else "asymmetric"
    )
    if call.get("mode", "nearest") == "nearest" and way != "tf_crop_and_resize":
        return moved_by_runtime(0)(call, x, *others)
    is_plain = not call.get("antialias") and call.get("keep_aspect_ratio_policy") in (
        None,
        "stretch",
    )
    if call.get("mode") != "linear" or way not in _COORDINATES or x.dtype != FLOAT or not is_plain:
        raise ValueError("only nearest and plain linear resizing are planned")
    scales, sizes = [*others, None, None, None][1:3] if call.opset > 10 else (*others[:1], None)
    for i, axis in enumerate(call.get("axes", range(x.ndim))):
        old = x.shape[axis]
        if sizes is not None and sizes.size:
            scale = (new := int(constant(sizes, "sizes")[i])) / old
        else:
            scale = float(constant(scales, "scales")[i])
            new = math.floor(np.float32(scale) * np.float32(old))
        if (new, scale) != (old, 1):
            call.trace.afford([2, new, x.size // old])
            places = _COORDINATES[way](np.arange(new), scale, old, new).clip(0, old - 1)
            x = _interpolated(x, axis, places)
    return x


def _interpolated(x: Computed, axis: int, places: Array) -> Computed:
    """Interpolate linearly along an axis, at fractional positions."""
    low = places.astype(np.int64)
    ids, part = np.moveaxis(x.ids, axis, -1), places - low
    terms = np.stack([ids[..., low], ids[..., np.minimum(low + 1, ids.shape[-1] - 1)]])
    factors = np.stack([1 - part, part]).reshape(2, *[1] * (x.ndim - 1), -1)
    return x.moved(np.moveaxis(x.trace.reduce("add", x.moved(terms), factors).ids, -1, axis))


RESIZING: dict[str, Entry] = {"Resize": _resize, "Upsample": _resize}
