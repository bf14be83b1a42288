"""Records a batched matrix product as whichever operations compute it with the least work."""

import numpy as np

from seqkern._adapter_api import Array, vector_length
from seqkern.onnx._plan.operations import DEEPEST_WITH_BIAS, Product, side_by_side
from seqkern.onnx._plan.trace import FLOAT, Computed, Tensor

# Groups with fewer outputs than this would leave a product's vectors nearly empty.
_LEAST_GROUP_OUTPUTS = 4
# A smaller product does not repay the steps that pair its inputs in _by_symmetry.
_LEAST_PAIRED_DEPTH, _LEAST_PAIRED_OUTPUTS = 64, 32


def multiply(left: Computed, right: Tensor, bias: Array | None = None) -> Computed:
    """Multiply (groups, rows, depth) by (groups, outputs, depth), and add a stored bias.

    The result is (groups, rows, outputs).
    """
    if left.dtype != FLOAT or right.dtype != FLOAT:
        raise ValueError(f"it multiplies {left.dtype} by {right.dtype}, not float32")
    (groups, _, depth), outputs = left.shape, right.shape[1]
    is_narrow = outputs < (_LEAST_GROUP_OUTPUTS if groups > 1 else 2)
    if isinstance(right, Computed) or is_narrow or not left.size:
        terms, factors = left.transpose((2, 0, 1)), right.transpose((2, 0, 1))
        y = left.trace.reduce("add", terms[..., None], factors[:, :, None])
    elif depth <= DEEPEST_WITH_BIAS:
        return _by_products(left, right, bias)
    else:
        y = (groups == 1 and _by_symmetry(left[0], right[0])) or _by_products(left, right, None)
    return y if bias is None else y + bias[:, None]


def _by_products(left: Computed, right: Array, bias: Array | None) -> Computed:
    """Record a Product for each group, or for as many narrow groups as fill a vector."""
    trace, (groups, rows, _), outputs = left.trace, left.shape, right.shape[1]
    trace.spend(left.shape)
    trace.count_multiply_adds(left.size * outputs)
    together = max(1, vector_length() // outputs)  # narrow groups share a vector
    results = []
    for first in range(0, groups, together):
        some = slice(first, first + together)
        ids = left.ids[some].swapaxes(0, 1).reshape(rows, -1)
        weight = side_by_side(right[some]) if len(right[some]) > 1 else right[first]
        own_bias = None if bias is None else bias[some].ravel()
        result = trace.new_ids((rows, len(weight)))
        trace.record(
            Product(result, ids, weight, own_bias, trace.node, trace.coarsest, len(right[some]) > 1)
        )
        results.append(result.reshape(rows, -1, outputs).swapaxes(0, 1))
    return Computed(trace, np.concatenate(results))


def _by_symmetry(left: Computed, weight: Array) -> Computed | None:
    """Multiply with half the work if each filter is even or odd about its middle, or give None.

    That holds for a windowed Fourier transform, and for linear-phase filters. Two inputs that meet
    equal or opposite weights are added or subtracted first.
    """
    outputs, depth = weight.shape
    if depth < _LEAST_PAIRED_DEPTH or outputs < _LEAST_PAIRED_OUTPUTS:
        return None
    for first in 0, 1:  # under a periodic window, the first input has no partner
        early = np.arange(first, first + (depth - first) // 2)
        late = depth - 1 + first - early
        if _parities(weight[:2], early, late) is None:  # most weights fail at once
            continue
        if (is_even := _parities(weight, early, late)) is None:
            continue
        single = np.setdiff1d(np.arange(depth), np.r_[early, late])
        ids = np.empty((1, left.shape[0], outputs), np.int64)
        for rows, operation in (is_even, "add"), (~is_even, "subtract"):
            if rows.any():
                kept = single[weight[rows][:, single].any(0)]
                pairs = left[:, early].apply(operation, left[:, late])
                inputs = left.moved(np.hstack([pairs.ids, left.ids[:, kept]]))
                own = weight[rows][:, np.r_[early, kept]]
                left.trace.coarsest = "full"  # they are filter banks
                ids[..., rows] = _by_products(inputs[None], own[None], None).ids
        return left.moved(ids)
    return None


def _parities(weight: Array, early: Array, late: Array) -> Array | None:
    """Mark the even rows, or give None if a row is neither even nor odd.

    Weights count as equal to within the rounding of the largest one.
    """
    if not np.isfinite(rounding := np.abs(weight).max() * np.float32(2**-24)):
        return None
    a, b = weight[:, early].astype(float), weight[:, late]
    is_even, is_odd = ((np.abs(a + sign * b) <= rounding).all(1) for sign in (-1, 1))
    return is_even if (is_even | is_odd).all() else None
