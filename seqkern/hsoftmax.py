"""An exact hierarchical softmax: no sigmoid table and no clipped logit.

At each node on a class's path, ``sigmoid(weight[node] @ x + bias[node])`` is the probability of
bit 1. The class's probability is the product over its path. `weight` sets the type of the
arithmetic, and may have more rows than the tree has nodes.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from seqkern import _core
from seqkern._results import LossAndBackward
from seqkern._types import Array, Int64Array
from seqkern.code_tree import CodeTree, Paths, _lists_of, _tables_of
from seqkern.indexing import SparseRows, scatter_add


class Gradients(NamedTuple):
    """The gradients of the arguments. `bias` is None if there was none."""

    x: Array
    weight: Array | SparseRows
    bias: Array | SparseRows | None


class Backward(Protocol):
    """The second result of `vjp`."""

    def __call__(self, grad: ArrayLike | None = None, *, sparse: bool = False) -> Gradients: ...


class TopK(NamedTuple):
    """Each sample's likeliest classes, best first."""

    labels: Int64Array
    log_probs: Array


class ClassVectors(NamedTuple):
    """The arguments of `seqkern.CodeTree.cluster`."""

    vectors: Array
    counts: Int64Array


def loss(x: ArrayLike, paths: Paths, weight: ArrayLike, bias: ArrayLike | None = None) -> Array:
    """Compute each sample's negative log-likelihood.

    Parameters
    ----------
    x : (N, D) array_like
    paths : Paths
        Usually ``tree.paths(labels)``.
    weight : (nodes, D) array_like
    bias : (nodes,) or (nodes, 1) array_like, optional

    Returns
    -------
    (N,) ndarray

    Examples
    --------
    >>> paths = sk.CodeTree.balanced(4).paths([3])
    >>> np.exp(-sk.hsoftmax.loss(np.ones((1, 5)), paths, np.zeros((3, 5))))
    array([0.25])
    """
    return _core.softmax_loss(x, _lists_of(paths), weight, bias, False)[0]


def vjp(
    x: ArrayLike, paths: Paths, weight: ArrayLike, bias: ArrayLike | None = None
) -> LossAndBackward[Backward]:
    """Compute `loss`, and a function for its gradients.

    Parameters
    ----------
    x, paths, weight, bias
        As in `loss`.

    Returns
    -------
    loss : (N,) ndarray
    backward : callable
        ``backward(grad=None, *, sparse=False)`` maps the losses' gradient, (N,) or a scalar and
        ones by default, to those of ``(x, weight, bias)``. With `sparse`, the last two are
        `SparseRows` of the touched nodes. It may be called more than once, and gives the gradients
        at the values of this call, whatever has happened to the arguments since.

    Examples
    --------
    >>> paths = sk.CodeTree.balanced(4).paths([3])
    >>> loss, backward = sk.hsoftmax.vjp(np.ones((1, 5)), paths, np.zeros((3, 5)), np.zeros(3))
    >>> backward(sparse=True).bias
    SparseRows(rows=array([0, 2]), values=array([-0.5, -0.5]))
    """
    losses, saved = _core.softmax_loss(x, _lists_of(paths), weight, bias, True)

    def backward(grad: ArrayLike | None = None, *, sparse: bool = False) -> Gradients:
        grad_x, grad_weight, grad_bias, rows = saved.backward(grad, sparse)
        if rows is None:
            return Gradients(grad_x, grad_weight, grad_bias)
        sparse_bias = None if grad_bias is None else SparseRows(rows.copy(), grad_bias)
        return Gradients(grad_x, SparseRows(rows, grad_weight), sparse_bias)

    return LossAndBackward(losses, backward)


def log_probs(
    x: ArrayLike, tree: CodeTree, weight: ArrayLike, bias: ArrayLike | None = None
) -> Array:
    """Compute the log-probability of every class.

    Parameters
    ----------
    x, weight, bias
        As in `loss`.
    tree : CodeTree

    Returns
    -------
    (N, classes) ndarray

    Examples
    --------
    >>> np.exp(sk.hsoftmax.log_probs([[1.0]], sk.CodeTree.balanced(3), np.zeros((2, 1))))
    array([[0.5 , 0.25, 0.25]])
    """
    return _core.softmax_log_probs(x, _tables_of(tree), weight, bias)


def log_probs_grad(
    grad: ArrayLike, x: ArrayLike, tree: CodeTree, weight: ArrayLike, bias: ArrayLike | None = None
) -> Gradients:
    """Map the gradient of `log_probs`' result to those of its arguments.

    It serves losses that involve every class, such as distillation. For one label a sample, `vjp`
    is far quicker.

    Parameters
    ----------
    grad : (N, classes) array_like
    x, tree, weight, bias
        As in `log_probs`.

    Returns
    -------
    x, weight, bias : ndarray
        Dense, and shaped like the arguments. `bias` is None if there was none.

    Examples
    --------
    >>> tree = sk.CodeTree.balanced(3)
    >>> sk.hsoftmax.log_probs_grad([[0, 0, 1]], [[2.0]], tree, np.zeros((2, 1))).weight
    array([[-1.],
           [ 1.]])
    """
    return Gradients(*_core.softmax_log_probs_grad(grad, x, _tables_of(tree), weight, bias))


def topk(
    x: ArrayLike,
    tree: CodeTree,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    k: int = 1,
    exclude: tuple[ArrayLike, ArrayLike] | None = None,
) -> TopK:
    """Find each sample's `k` likeliest classes, exactly.

    It searches from the root, which on a trained model visits few nodes. Where that would not pay,
    it scores all classes instead. A NaN weight makes a sample NaN if its node is reached, and it is
    always reached if a class below it could be among the best.

    Parameters
    ----------
    x, weight, bias
        As in `loss`.
    tree : CodeTree
    k : int
        From 1 to the number of classes.
    exclude : (labels, offsets), optional
        A ragged batch with one sequence of classes for each sample, such as the items that a user
        has seen. They may repeat, in any order. The other classes keep their probabilities.

    Returns
    -------
    labels : (N, k) int64 ndarray
        Best first, with ties to the lower label. All -1 for a NaN sample, and -1 in the places
        for which `exclude` leaves no class.
    log_probs : (N, k) ndarray
        NaN for a NaN sample, and -inf in the places that have no class.

    Examples
    --------
    >>> model = sk.CodeTree.balanced(3), [[-3.0], [1.0]]
    >>> sk.hsoftmax.topk([[1.0]], *model, k=2).labels
    array([[2, 1]])
    >>> sk.hsoftmax.topk([[1.0], [1.0]], *model, k=2, exclude=sk.concat([[2], [2, 0]])).labels
    array([[ 1,  0],
           [ 1, -1]])
    """
    return TopK(*_core.softmax_topk(x, _tables_of(tree), weight, bias, k, exclude))


def sample(
    x: ArrayLike,
    tree: CodeTree,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    rng: Any = None,
) -> Int64Array:
    """Draw one class for each sample from its distribution.

    Parameters
    ----------
    x, weight, bias
        As in `loss`.
    tree : CodeTree
    rng : Generator or seed, optional
        Anything that `numpy.random.default_rng` takes.

    Returns
    -------
    (N,) int64 ndarray
        -1 for a NaN sample.

    Examples
    --------
    >>> sk.hsoftmax.sample([[99.0], [-99.0]], sk.CodeTree.balanced(2), [[1.0]], rng=0)
    array([1, 0])
    """
    return _core.softmax_sample(x, _tables_of(tree), weight, bias, rng)


def class_vectors(batches: Iterable[tuple[ArrayLike, ArrayLike]], num_classes: int) -> ClassVectors:
    """Describe each class by the inputs that predict it, for `seqkern.CodeTree.cluster`.

    A class's vector is the direction of its mean input from the mean of all, after the inputs are
    half whitened. That clusters into better trees than the plain means do.

    Parameters
    ----------
    batches : iterable of (x, labels)
        Pairs of (N, D) and (N,) arrays: what a trained model passes to `loss` on its training
        data, and the right classes. Only one batch is held at a time.
    num_classes : int

    Returns
    -------
    vectors : (num_classes, D) float32 ndarray
        Of length 1, or zeros for a class that never occurs.
    counts : (num_classes,) int64 ndarray

    Examples
    --------
    >>> vectors, counts = sk.hsoftmax.class_vectors([([[1.0], [2.0], [6.0]], [0, 0, 2])], 3)
    >>> vectors.ravel(), counts
    (array([-1.,  0.,  1.], dtype=float32), array([2, 0, 1]))
    >>> sk.CodeTree.cluster(vectors, counts)
    CodeTree(num_classes=3, depth=2)
    """
    counts = np.zeros(CodeTree.balanced(num_classes).num_classes, np.int64)
    origin = None
    for batch in batches:
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise TypeError("batches must hold pairs (x, labels); for one, pass [(x, labels)]")
        x, labels = _core.read_labelled_rows(*batch, len(counts))
        if len(x) == 0:
            continue
        if origin is None:
            origin = x[0].copy()  # measured from here, a large offset cannot swamp the variance
            sums, squares = np.zeros((len(counts), len(origin))), np.zeros((len(origin),) * 2)
        if x.shape[1] != len(origin):
            raise ValueError(f"x has {x.shape[1]} columns, but an earlier batch had {len(origin)}")
        x -= origin
        np.add.at(counts, labels, 1)
        scatter_add(sums, labels, x)
        squares += x.T @ x
    if origin is None:
        raise ValueError("batches holds no samples")
    mean = sums.sum(axis=0) / counts.sum()
    variances, axes = np.linalg.eigh(squares / counts.sum() - np.outer(mean, mean))
    # Half whitening divides by the variance's fourth root, where whitening would take its square
    # root. The floor keeps unused directions from growing.
    scales = (variances + (1e-3 * variances.sum() / max(1, len(mean)) or 1)) ** -0.25
    sums -= counts[:, None] * mean
    vectors = sums @ (axes * scales @ axes.T)
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    vectors /= np.where(lengths > 0, lengths, 1)
    return ClassVectors(vectors.astype(np.float32), counts)
