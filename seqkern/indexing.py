"""Gathering slices of an array by index, and adding into them.

Negative indices count from the end. Repeated indices add up in index order, so sums have the same
bits at any thread count. A float32 row that takes thousands of them is totalled in float64.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, overload

from numpy.typing import ArrayLike

from seqkern import _core
from seqkern._types import Array, Int64Array


class SparseRows(NamedTuple):
    """Some rows of an array whose other rows are zero.

    Attributes
    ----------
    rows : (K,) int64 ndarray
        Sorted and unique.
    values : (K, ...) ndarray

    Examples
    --------
    >>> table = np.ones(3)
    >>> grad = sk.SparseRows(np.array([0, 2]), np.array([1.0, 4.0]))
    >>> sk.scatter_add(table, *grad, scale=-0.5)  # a step of gradient descent
    >>> table
    array([ 0.5,  1. , -1. ])
    """

    rows: Int64Array
    values: Array


def gather(x: ArrayLike, index: ArrayLike, axis: int = 0, *, out: Array | None = None) -> Array:
    """Copy the slices of `x` that `index` names along one axis.

    Parameters
    ----------
    x : array_like
    index : (K,) or (K, 1) array_like of int
    axis : int
    out : ndarray, optional
        Receives the result.

    Returns
    -------
    ndarray
        The shape of `x`, with K in place of `axis`.

    Examples
    --------
    >>> sk.gather([[1, 2], [3, 4], [5, 6]], [2, 0])
    array([[5, 6],
           [1, 2]])
    """
    return _core.gather(x, index, axis, out)


def gather_nd(x: ArrayLike, index: ArrayLike, *, out: Array | None = None) -> Array:
    """Copy the slices of `x` that tuples of indices name along its first K axes.

    Parameters
    ----------
    x : array_like
    index : (..., K) array_like of int
        K is at most ``x.ndim``.
    out : ndarray, optional
        Receives the result.

    Returns
    -------
    ndarray
        Of shape ``index.shape[:-1] + x.shape[K:]``.

    Examples
    --------
    >>> sk.gather_nd([[1, 2], [3, 4]], [[1, 0], [0, -1]])
    array([3, 2])
    """
    return _core.gather_nd(x, index, out)


@overload
def gather_grad(
    grad: ArrayLike,
    index: ArrayLike,
    shape: Sequence[int],
    axis: int = 0,
    *,
    sparse: Literal[False] = False,
) -> Array: ...
@overload
def gather_grad(
    grad: ArrayLike, index: ArrayLike, shape: Sequence[int], axis: int = 0, *, sparse: Literal[True]
) -> SparseRows: ...
@overload
def gather_grad(
    grad: ArrayLike, index: ArrayLike, shape: Sequence[int], axis: int = 0, *, sparse: bool
) -> Array | SparseRows: ...
def gather_grad(
    grad: ArrayLike, index: ArrayLike, shape: Sequence[int], axis: int = 0, *, sparse: bool = False
) -> Array | SparseRows:
    """Compute the gradient of `gather` with respect to `x`.

    Parameters
    ----------
    grad : array_like
        The gradient of the gather's result.
    index, axis
        As given to `gather`.
    shape : sequence of int
        The shape of `x`.
    sparse : bool
        Return only the touched rows, in time and memory that do not depend on ``shape[0]``. It
        needs axis 0.

    Returns
    -------
    ndarray of `shape`, or SparseRows

    Examples
    --------
    >>> sk.gather_grad([1.0, 2.0, 4.0], [3, 0, 3], (5,))
    array([2., 0., 0., 5., 0.])
    >>> sk.gather_grad([1.0, 2.0, 4.0], [3, 0, 3], (5,), sparse=True)
    SparseRows(rows=array([0, 3]), values=array([2., 5.]))
    """
    result = _core.gather_grad(grad, index, shape, axis, sparse)
    return SparseRows(*result) if isinstance(result, tuple) else result


def gather_nd_grad(grad: ArrayLike, index: ArrayLike, shape: Sequence[int]) -> Array:
    """Compute the gradient of `gather_nd` with respect to `x`.

    Parameters
    ----------
    grad : array_like
        The gradient of the gather's result.
    index : (..., K) array_like of int
    shape : sequence of int
        The shape of `x`.

    Returns
    -------
    ndarray of `shape`

    Examples
    --------
    >>> sk.gather_nd_grad([1.0, 2.0], [[1, 0], [1, 0]], (2, 2))
    array([[0., 0.],
           [3., 0.]])
    """
    return _core.gather_nd_grad(grad, index, shape)


def scatter_add(
    target: Array, index: ArrayLike, updates: ArrayLike, axis: int = 0, *, scale: float = 1.0
) -> None:
    """Add `scale` times slice ``k`` of `updates` to slice ``index[k]`` of `target`, in place.

    Parameters
    ----------
    target : float32 or float64 ndarray
    index : (K,) or (K, 1) array_like of int
    updates : array_like
        The shape of `target`, with K in place of `axis`.
    axis : int
    scale : float

    Examples
    --------
    >>> target = np.zeros(3)
    >>> sk.scatter_add(target, [2, 2, 0], [1, 2, 4])
    >>> target
    array([4., 0., 3.])
    """
    _core.scatter_add(target, index, updates, axis, scale)
