"""A linear-chain conditional random field over a ragged batch.

A path gives each row of a sequence a tag. Its score is the sum of ``emissions[row, tag]`` over the
rows, of ``transitions[from, to]`` over neighbouring rows, and of `start` and `end` at its first and
last tags. Its probability is proportional to the exponential of that. A score of -inf forbids a tag
or a transition, and one of +inf counts as NaN.

`transitions` sets the type of the arithmetic. A sequence whose scores are too far apart for that
type is redone in float64, and if need be in logarithms, which is slower but as accurate. Its
results have the same bits in any batch, and all results do at any thread count.
"""

from typing import NamedTuple, Protocol

from numpy.typing import ArrayLike

from seqkern import _core
from seqkern._results import LossAndBackward
from seqkern._types import Array, Int64Array


class BestPaths(NamedTuple):
    """Each row's tag on its sequence's best path, and each of those paths' score."""

    tags: Int64Array
    scores: Array


class Gradients(NamedTuple):
    """The gradients of the losses. `start` and `end` are None if there were none."""

    emissions: Array
    transitions: Array
    start: Array | None
    end: Array | None


class Backward(Protocol):
    """The second result of `vjp`."""

    def __call__(self, grad: ArrayLike | None = None) -> Gradients: ...


def decode(
    emissions: ArrayLike,
    offsets: ArrayLike,
    transitions: ArrayLike,
    start: ArrayLike | None = None,
    end: ArrayLike | None = None,
) -> BestPaths:
    """Find each sequence's best path, by Viterbi's algorithm.

    Among equal paths it takes the lowest last tag, then the lowest tag before that, and so on.

    Parameters
    ----------
    emissions : (rows, tags) array_like
    offsets : (B + 1,) array_like of int
    transitions : (tags, tags) array_like
        Indexed [from, to].
    start, end : (tags,) array_like, optional

    Returns
    -------
    tags : (rows,) int64 ndarray
        -1 throughout a sequence that has a NaN or no allowed path.
    scores : (B,) ndarray
        For those sequences NaN and -inf, and for an empty one 0.

    Examples
    --------
    >>> transitions = [[0.0, -np.inf], [0.0, 0.0]]  # tag 1 never follows tag 0
    >>> sk.crf.decode([[1, 0], [0, 3], [2, 0]], [0, 3], transitions)
    BestPaths(tags=array([1, 1, 0]), scores=array([5.]))
    """
    return BestPaths(*_core.TagScores(emissions, offsets, transitions, start, end).decode())


def marginals(
    emissions: ArrayLike,
    offsets: ArrayLike,
    transitions: ArrayLike,
    start: ArrayLike | None = None,
    end: ArrayLike | None = None,
) -> Array:
    """Compute the probability of each tag at each row, over all paths.

    Parameters
    ----------
    emissions, offsets, transitions, start, end
        As in `decode`.

    Returns
    -------
    (rows, tags) ndarray
        NaN throughout a sequence that has a NaN or no allowed path.

    Examples
    --------
    >>> sk.crf.marginals(np.zeros((2, 2)), [0, 2], [[0.0, -np.inf], [0.0, 0.0]]).round(2)
    array([[0.33, 0.67],
           [0.67, 0.33]])
    """
    return _core.TagScores(emissions, offsets, transitions, start, end).marginals()


def loss(
    emissions: ArrayLike,
    offsets: ArrayLike,
    tags: ArrayLike,
    transitions: ArrayLike,
    start: ArrayLike | None = None,
    end: ArrayLike | None = None,
) -> Array:
    """Compute the negative log-probability of each sequence's given path.

    Parameters
    ----------
    emissions, offsets, transitions, start, end
        As in `decode`.
    tags : (rows,) array_like of int

    Returns
    -------
    (B,) ndarray
        0 for an empty sequence, inf for a forbidden path, and NaN for a sequence that has a NaN or
        no allowed path.

    Examples
    --------
    >>> losses = sk.crf.loss(np.zeros((3, 2)), [0, 2, 3], [0, 1, 1], np.zeros((2, 2)))
    >>> np.exp(-losses).round(2)
    array([0.25, 0.5 ])
    """
    return _core.TagScores(emissions, offsets, transitions, start, end).with_labels(tags).loss()


def vjp(
    emissions: ArrayLike,
    offsets: ArrayLike,
    tags: ArrayLike,
    transitions: ArrayLike,
    start: ArrayLike | None = None,
    end: ArrayLike | None = None,
) -> LossAndBackward[Backward]:
    """Compute `loss`, and a function for its gradients.

    Parameters
    ----------
    emissions, offsets, tags, transitions, start, end
        As in `loss`. They are copied, so later changes do not reach `backward`.

    Returns
    -------
    loss : (B,) ndarray
    backward : callable
        ``backward(grad=None)`` gives the gradients of ``(grad * loss).sum()`` with respect to
        ``(emissions, transitions, start, end)``. `grad` is (B,) or a scalar, and 1 by default.

    Examples
    --------
    >>> losses, backward = sk.crf.vjp(np.zeros((2, 2)), [0, 2], [0, 1], np.zeros((2, 2)))
    >>> backward().transitions.round(2)
    array([[ 0.25, -0.75],
           [ 0.25,  0.25]])
    """
    scores = _core.TagScores(emissions, offsets, transitions, start, end, True).with_labels(tags)

    def backward(grad: ArrayLike | None = None) -> Gradients:
        return Gradients(*scores.gradients(grad))

    return LossAndBackward(scores.loss(), backward)


def _loss_grad(
    grad: ArrayLike | None,
    emissions: ArrayLike,
    offsets: ArrayLike,
    tags: ArrayLike,
    transitions: ArrayLike,
    start: ArrayLike | None = None,
    end: ArrayLike | None = None,
) -> Gradients:
    """Compute what `vjp`'s backward gives, for an autograd that keeps the arguments itself."""
    scores = _core.TagScores(emissions, offsets, transitions, start, end).with_labels(tags)
    return Gradients(*scores.gradients(grad))
