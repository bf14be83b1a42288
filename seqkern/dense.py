"""The dense layer."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from seqkern import _core
from seqkern._formats import Formats, counts_of, shares_of
from seqkern._immutable import Immutable, Replacement, option, views
from seqkern._results import ResultAndBackward
from seqkern._types import Activation, Array, Precision


class DenseWeights(NamedTuple):
    """A dense layer's weights in PyTorch's layout. A bias that was not given is None."""

    weight: Array
    bias: Array | None


class DenseGradients(NamedTuple):
    """The gradients of a dense layer's inputs. That of a bias that was not given is None."""

    x: Array
    weight: Array
    bias: Array | None


class Dense(Immutable):
    """``activation(x @ weight.T + bias)``. It prepares a copy of its weights, and is immutable.

    Parameters
    ----------
    weight : (out, in) array_like
        It sets the dtype: float32 if it is float32 or a narrower float, else float64.
    bias : (out,) array_like, optional
    activation : {"identity", "sigmoid", "tanh", "relu", "hard_sigmoid"}
    precision : {"full", "int16", "int8"}
        The integer precisions are for faster, approximate inference, and need no calibration.
        Results are then float32, and there is no `vjp`.

    Examples
    --------
    >>> dense = sk.Dense([[1.0, 2.0], [-3.0, 0.0]], [0.5, 0.5], activation="relu")
    >>> dense
    Dense(input_size=2, output_size=2, dtype=float64, activation='relu')
    >>> dense([1.0, 1.0])
    array([3.5, 0. ])
    """

    __slots__ = ("_bound", "_options")

    def __init__(
        self,
        weight: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        activation: Activation = "identity",
        precision: Precision = "full",
    ) -> None:
        self._bound = _core.BoundDense(weight, bias, activation, precision)
        self._options = {"activation": self._bound.activation, "precision": self._bound.precision}

    def __call__(self, x: ArrayLike, *, out: Array | None = None) -> Array:
        """Apply the layer to each row.

        Parameters
        ----------
        x : (..., in) array_like
        out : ndarray, optional
            Receives the result.

        Returns
        -------
        (..., out) ndarray

        Examples
        --------
        >>> sk.Dense(np.ones((3, 2)))(np.ones((4, 5, 2))).shape
        (4, 5, 3)
        """
        return self._bound.run(x, out)

    def vjp(self, x: ArrayLike) -> ResultAndBackward[Array, Callable[[ArrayLike], DenseGradients]]:
        """Apply the layer, and return a function for the gradients.

        Returns
        -------
        result : (..., out) ndarray
        backward : callable
            ``backward(grad)`` gives the gradients of ``(x, weight, bias)``, with None for a bias
            that was not given. It may be called more than once.

        Examples
        --------
        >>> y, backward = sk.Dense([[1.0, 2.0]]).vjp([[3.0, 4.0]])
        >>> backward([[10.0]]).weight
        array([[30., 40.]])
        """
        y, tape = self._bound.record(x)
        return ResultAndBackward(y, lambda grad: DenseGradients(*tape.backward(grad)))

    activation: Activation = option("activation")
    precision: Precision = option("precision")

    @property
    def weights(self) -> DenseWeights:
        """The constructor's arrays, read-only. A bias that was not given is None."""
        return DenseWeights(*views(self._bound.weights))

    @property
    def input_size(self) -> int:
        """The width of an input row."""
        return int(self.weights.weight.shape[1])

    @property
    def output_size(self) -> int:
        """The width of a result's row."""
        return len(self.weights.weight)

    @property
    def dtype(self) -> np.dtype[Any]:
        """float32 or float64: the type of all arithmetic and results."""
        return self._bound.dtype

    def formats(self) -> Formats:
        """Give the share of the rows so far that each format has taken.

        A small layer stays in float32, and a row whose error would be too large takes a finer
        format than `precision`.

        Examples
        --------
        >>> dense = sk.Dense(np.ones((100, 100)) / 100, precision="int8")
        >>> y = dense([np.ones(100), np.full(100, 1e9)])
        >>> dense.formats()
        {'weight': {'int8': 0.5, 'full': 0.5}}
        """
        return shares_of(counts_of("weight", self._bound))

    def with_weights(self, weight: Replacement = ..., bias: Replacement = ...) -> Self:
        """Make a layer with other weights. It keeps those that are left out; None drops the bias.

        Examples
        --------
        >>> sk.Dense([[1.0]], [5.0]).with_weights([[2.0]])([1.0])
        array([7.])
        """
        return self._changed(weight=weight, bias=bias)

    def with_precision(self, name: Precision) -> Self:
        """Make a copy that computes at another precision.

        Examples
        --------
        >>> sk.Dense(np.ones((3, 1))).with_precision("int8")
        Dense(input_size=1, output_size=3, dtype=float32, precision='int8')
        """
        return self._changed(precision=name)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.weights._asdict(), **self._options}

    def __repr__(self) -> str:
        sizes = {"input_size": self.input_size, "output_size": self.output_size}
        return self._describe({**sizes, "dtype": self.dtype}, self._options)
