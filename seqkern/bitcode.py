"""Paddle's ``MatrixBitCodeFunctor``: the pieces of a loss along paths through a tree.

``tmat`` has a row per sample. Below, ``j`` runs over sample ``i``'s path, whose step ``j`` is the
pair (``node``, ``bit``); other entries of ``tmat`` are left alone. An argument that is updated in
place must be float32 or float64, and sets the type of the arithmetic. For the usual loss,
`seqkern.hsoftmax` is faster and more exact.
"""

from numpy.typing import ArrayLike

from seqkern import _core
from seqkern._types import Array
from seqkern.code_tree import Paths, _lists_of
from seqkern.indexing import SparseRows


def add(tmat: Array, paths: Paths, vec: ArrayLike) -> None:
    """Compute ``tmat[i, j] += vec[node]``, in place.

    Parameters
    ----------
    tmat : (N, at least paths.width) ndarray
    paths : Paths
    vec : (nodes,) or (nodes, 1) array_like

    Examples
    --------
    >>> tmat = np.zeros((1, 2))
    >>> sk.bitcode.add(tmat, sk.Paths([[2, 0]], [[1, 0]]), [10, 20, 30])
    >>> tmat
    array([[30., 10.]])
    """
    _core.bitcode_add(tmat, _lists_of(paths), vec)


def add_grad(vec: Array, paths: Paths, tmat: ArrayLike) -> None:
    """Compute ``vec[node] += tmat[i, j]``, in place.

    Parameters
    ----------
    vec : (nodes,) or (nodes, 1) ndarray
    paths : Paths
    tmat : (N, at least paths.width) array_like

    Examples
    --------
    >>> vec = np.zeros(3)
    >>> sk.bitcode.add_grad(vec, sk.Paths([[2, 0]], [[1, 0]]), [[5, 7]])
    >>> vec
    array([7., 0., 5.])
    """
    _core.bitcode_add_grad(vec, _lists_of(paths), tmat)


def sub(tmat: Array, paths: Paths) -> None:
    """Compute ``tmat[i, j] -= bit``, in place.

    Parameters
    ----------
    tmat : (N, at least paths.width) ndarray
    paths : Paths

    Examples
    --------
    >>> tmat = np.zeros((1, 2))
    >>> sk.bitcode.sub(tmat, sk.Paths([[2, 0]], [[1, 0]]))
    >>> tmat
    array([[-1.,  0.]])
    """
    _core.bitcode_sub(tmat, _lists_of(paths))


def mul(tmat: Array, paths: Paths, weight: ArrayLike, x: ArrayLike) -> None:
    """Compute ``tmat[i, j] += weight[node] @ x[i]``, in place.

    Parameters
    ----------
    tmat : (N, at least paths.width) ndarray
    paths : Paths
    weight : (nodes, D) array_like
    x : (N, D) array_like

    Examples
    --------
    >>> tmat = np.zeros((1, 2))
    >>> sk.bitcode.mul(tmat, sk.Paths([[2, 0]], [[1, 0]]), [[1], [2], [3]], [[10]])
    >>> tmat
    array([[30., 10.]])
    """
    _core.bitcode_mul(tmat, _lists_of(paths), weight, x)


def mul_grad_weight(
    weight: Array | SparseRows, paths: Paths, tmat: ArrayLike, x: ArrayLike
) -> None:
    """Compute ``weight[node] += tmat[i, j] * x[i]``, in place.

    Parameters
    ----------
    weight : (nodes, D) ndarray, or SparseRows
        A `SparseRows` must list every node in ``paths.nodes``.
    paths : Paths
    tmat : (N, at least paths.width) array_like
    x : (N, D) array_like

    Examples
    --------
    >>> paths = sk.Paths([[2, 0]], [[1, 0]])
    >>> grad = sk.SparseRows(paths.nodes, np.zeros((2, 1)))
    >>> sk.bitcode.mul_grad_weight(grad, paths, [[5, 7]], [[10]])
    >>> grad.rows, grad.values.ravel()
    (array([0, 2]), array([70., 50.]))
    """
    rows, values = weight if isinstance(weight, SparseRows) else (None, weight)
    _core.bitcode_mul_grad_weight(values, rows, _lists_of(paths), tmat, x)


def mul_grad_error(x: Array, paths: Paths, tmat: ArrayLike, weight: ArrayLike) -> None:
    """Compute ``x[i] += tmat[i, j] * weight[node]``, in place.

    Parameters
    ----------
    x : (N, D) ndarray
    paths : Paths
    tmat : (N, at least paths.width) array_like
    weight : (nodes, D) array_like

    Examples
    --------
    >>> x = np.zeros((1, 1))
    >>> sk.bitcode.mul_grad_error(x, sk.Paths([[2, 0]], [[1, 0]]), [[5, 7]], [[1], [2], [3]])
    >>> x
    array([[22.]])
    """
    _core.bitcode_mul_grad_error(x, _lists_of(paths), tmat, weight)


def sum(tmat: ArrayLike, paths: Paths, scale: float = 1.0) -> Array:
    """Compute `scale` times the sum of ``tmat[i, j]`` where the bit is 1.

    Parameters
    ----------
    tmat : (N, at least paths.width) array_like
    paths : Paths
    scale : float

    Returns
    -------
    (N,) ndarray

    Examples
    --------
    >>> sk.bitcode.sum([[5, 7]], sk.Paths([[2, 0]], [[1, 0]]), scale=-1)
    array([-5.])
    """
    return _core.bitcode_sum(tmat, _lists_of(paths), scale)
