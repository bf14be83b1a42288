"""PaddlePaddle's GRU operators, in its own weight layouts.

They prepare their weights on every call. To run the same weights many times, build a `GRU`.
"""

from typing import NamedTuple

from numpy.typing import ArrayLike

from seqkern import _core
from seqkern._types import Activation, Array


class GRUUnitOutput(NamedTuple):
    """The results of `gru_unit`."""

    hidden: Array
    reset_hidden_prev: Array
    gate: Array


def search_grnn(x: ArrayLike, offsets: ArrayLike, wi: ArrayLike, wh: ArrayLike) -> Array:
    """Run a GRU without biases over a ragged batch, from zero states.

    The reset gate acts after the recurrent product, and the update gate keeps the state.

    Parameters
    ----------
    x : (rows, E) array_like
    offsets : (B + 1,) array_like of int
    wi : (3, H, E) array_like
    wh : (3, H, H) array_like
        Input and recurrent weights, in the order candidate, reset, update.

    Returns
    -------
    (rows, H) ndarray

    Examples
    --------
    >>> sk.search_grnn(np.ones((5, 2)), [0, 3, 5], np.ones((3, 4, 2)), np.ones((3, 4, 4))).shape
    (5, 4)
    """
    return _core.search_grnn(x, offsets, wi, wh)


def gru_unit(
    input: ArrayLike,
    hidden_prev: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    gate_activation: Activation | int = "sigmoid",
    activation: Activation | int = "tanh",
    origin_mode: bool = False,
) -> GRUUnitOutput:
    """Take one GRU step on inputs that are already projected.

    The reset gate acts before the recurrent product.

    Parameters
    ----------
    input : (N, 3H) array_like
        Columns in the order update, reset, candidate.
    hidden_prev : (N, H) array_like
    weight : (H, 3H) array_like
        Not a real matrix: read in C order, it holds an (H, 2H) matrix for the update and reset
        gates, then an (H, H) matrix for the candidate.
    bias : (1, 3H) or (3H,) array_like, optional
    gate_activation, activation : {"identity", "sigmoid", "tanh", "relu"}, or 0 to 3
    origin_mode : bool
        If true, ``hidden = u * h + (1 - u) * c``; otherwise ``(1 - u) * h + u * c``.

    Returns
    -------
    hidden : (N, H) ndarray
    reset_hidden_prev : (N, H) ndarray
        The reset gate times `hidden_prev`.
    gate : (N, 3H) ndarray
        The activated update gate, reset gate and candidate.

    Examples
    --------
    >>> sk.gru_unit([[0.0, 0.0, 0.0]], [[0.8]], np.zeros((1, 3))).hidden
    array([[0.4]])
    """
    return GRUUnitOutput(
        *_core.gru_unit(input, hidden_prev, weight, bias, gate_activation, activation, origin_mode)
    )


def dynamic_gru(
    input: ArrayLike,
    offsets: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    h0: ArrayLike | None = None,
    *,
    is_reverse: bool = False,
    gate_activation: Activation | int = "sigmoid",
    activation: Activation | int = "tanh",
    origin_mode: bool = False,
) -> Array:
    """Take `gru_unit` steps along each sequence of a ragged batch.

    Parameters
    ----------
    input : (rows, 3H) array_like
    offsets : (B + 1,) array_like of int
    weight, bias, gate_activation, activation, origin_mode
        As in `gru_unit`.
    h0 : (B, H) or (H,) array_like, optional
        Zeros by default.
    is_reverse : bool
        Walk each sequence from its end. The result stays in input order.

    Returns
    -------
    (rows, H) ndarray

    Examples
    --------
    >>> sk.dynamic_gru(np.zeros((2, 3)), [0, 2], np.zeros((1, 3)), h0=[[0.8]])
    array([[0.4],
           [0.2]])
    """
    return _core.dynamic_gru(
        input, offsets, weight, bias, h0, is_reverse, gate_activation, activation, origin_mode
    )
