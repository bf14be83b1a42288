"""Pooling and softmax over each sequence's rows, and their gradients.

A sequence's result has the same bits in any batch and at any thread count.
"""

from typing import Literal, NamedTuple, TypeAlias

from numpy.typing import ArrayLike

from seqkern import _core
from seqkern._types import Array
from seqkern.indexing import SparseRows

PoolMode: TypeAlias = Literal["sum", "mean", "max"]


class PoolGradients(NamedTuple):
    """The gradients of `sequence_pool`. `weights` is None if there were none."""

    values: Array | SparseRows
    weights: Array | None


def sequence_pool(
    values: ArrayLike,
    offsets: ArrayLike,
    mode: PoolMode = "sum",
    *,
    weights: ArrayLike | None = None,
    index: ArrayLike | None = None,
) -> Array:
    """Reduce each sequence's rows to one.

    Sums are taken in stages, so float32 stays accurate over millions of rows. A NaN makes its
    column's result NaN, in a maximum too.

    Parameters
    ----------
    values : (rows, ...) array_like
        It sets the type of the arithmetic.
    offsets : (B + 1,) array_like of int
    mode : {"sum", "mean", "max"}
    weights : (rows,) or (rows, 1) array_like, optional
        A factor for each row of a sum, such as its attention.
    index : (rows,) array_like of int, optional
        Makes an embedding bag: `values` is a table, and row ``k`` is ``values[index[k]]``. Like
        token ids, these must not be negative.

    Returns
    -------
    (B, ...) ndarray
        Zeros for an empty sequence.

    Examples
    --------
    >>> sk.sequence_pool([1.0, 2.0, 6.0, 4.0], [0, 3, 3, 4], "mean")
    array([3., 0., 4.])
    >>> sk.sequence_pool([[1.0, 2.0], [10.0, 20.0]], [0, 3], index=[1, 0, 1])
    array([[21., 42.]])
    """
    return _core.sequence_pool(values, offsets, mode, weights, index)


def sequence_pool_grad(
    grad: ArrayLike,
    values: ArrayLike,
    offsets: ArrayLike,
    mode: PoolMode = "sum",
    *,
    weights: ArrayLike | None = None,
    index: ArrayLike | None = None,
    sparse: bool = False,
) -> PoolGradients:
    """Compute the gradients of `sequence_pool` with respect to `values` and `weights`.

    A maximum's gradient goes to the first row that holds it.

    Parameters
    ----------
    grad : (B, ...) array_like
        The gradient of the pooled rows.
    values, offsets, mode, weights, index
        As given to `sequence_pool`.
    sparse : bool
        Give the table's gradient only for the rows that `index` names.

    Returns
    -------
    values : ndarray or SparseRows
    weights : ndarray or None
        Both in the shapes of their arguments and the type of `values`.

    Examples
    --------
    >>> sk.sequence_pool_grad([1.0, 2.0], [5.0, 7.0, 7.0, 3.0], [0, 3, 4], "max").values
    array([0., 1., 0., 2.])
    """
    grad_values, grad_weights, rows = _core.sequence_pool_grad(
        grad, values, offsets, mode, weights, index, sparse
    )
    return PoolGradients(
        grad_values if rows is None else SparseRows(rows, grad_values), grad_weights
    )


def sequence_softmax(scores: ArrayLike, offsets: ArrayLike) -> Array:
    """Compute a softmax down each sequence's rows, for each column apart.

    A score of -inf gets probability 0. As in PyTorch, a sequence's column is all NaN if it has a
    NaN or +inf, or nothing but -inf.

    Parameters
    ----------
    scores : (rows, ...) array_like
    offsets : (B + 1,) array_like of int

    Returns
    -------
    ndarray
        Of the shape of `scores`.

    Examples
    --------
    >>> sk.sequence_softmax([3.0, 3.0, -np.inf, 8.0], [0, 3, 4])
    array([0.5, 0.5, 0. , 1. ])
    """
    return _core.sequence_softmax(scores, "scores", offsets, None, False)


def sequence_softmax_grad(grad: ArrayLike, probs: ArrayLike, offsets: ArrayLike) -> Array:
    """Compute the gradient of `sequence_softmax` with respect to `scores`.

    Parameters
    ----------
    grad : (rows, ...) array_like
        The gradient of `probs`.
    probs : (rows, ...) array_like
        The result of `sequence_softmax`. It sets the type of the arithmetic.
    offsets : (B + 1,) array_like of int

    Returns
    -------
    ndarray
        Of the shape of `probs`.

    Examples
    --------
    >>> sk.sequence_softmax_grad([1.0, 0.0, 5.0], [0.5, 0.5, 1.0], [0, 2, 3])
    array([ 0.25, -0.25,  0.  ])
    """
    return _core.sequence_softmax(probs, "probs", offsets, grad, True)
