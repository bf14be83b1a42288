"""GRU layers, stacks of them, and both behind an embedding."""

from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

from numpy.typing import ArrayLike

from seqkern import _core
from seqkern._immutable import Replacement, option
from seqkern._results import ResultAndBackward
from seqkern._types import Activation, Array, Precision
from seqkern.recurrent._models import CELLS, Cell, Embedded, Layer, Model, OfFeatures, Stack

_Gradients = TypeVar("_Gradients", covariant=True)


class GRUOutput(NamedTuple):
    """The state after each row, and each sequence's last state."""

    y: Array
    h: Array


class GRUWeights(NamedTuple):
    """One GRU's weights in PyTorch's layout. A bias that was not given is None."""

    weight_ih: Array
    weight_hh: Array
    bias_ih: Array | None
    bias_hh: Array | None


class GRUGradients(NamedTuple):
    """The gradients of a GRU's inputs. Each is None if that input was not given."""

    x: Array
    h0: Array | None
    weight_ih: Array
    weight_hh: Array
    bias_ih: Array | None
    bias_hh: Array | None


class StackGradients(NamedTuple):
    """The gradients of a stack's inputs, with one entry of `weights` per GRU, in state order."""

    x: Array
    h0: Array | None
    weights: list[GRUWeights]


class Backward(Protocol[_Gradients]):
    """Maps the gradients of `y` and `h`, zeros by default, to those of the inputs."""

    def __call__(
        self, grad_y: ArrayLike | None = None, grad_h: ArrayLike | None = None
    ) -> _Gradients: ...


class _Calls(Model):
    """The inference calls of all GRU models."""

    __slots__ = ()

    def __call__(
        self,
        x: ArrayLike,
        offsets: ArrayLike | None = None,
        h0: ArrayLike | None = None,
        *,
        out: Array | None = None,
    ) -> GRUOutput:
        """Run over whole sequences.

        Parameters
        ----------
        x : (rows, E) or (B, T, E) array_like
            A ragged batch's values. Without `offsets`, one sequence or B of equal length,
            which is (T, B, E) if the model's `batch_first` is False.
        offsets : (B + 1,) array_like of int, optional
        h0 : (B, H) or (H,) array_like, optional
            Each sequence's first state, or one for all. Zeros by default.
        out : ndarray, optional
            Receives `y`.

        Returns
        -------
        y : (rows, H) or (B, T, H) ndarray
            The state after each row, in input order.
        h : (B, H) ndarray, or (H,) for one sequence without offsets
            Each sequence's last state, which for an empty one is its `h0`.

        Examples
        --------
        >>> gru = sk.GRU(np.ones((12, 2)), np.ones((12, 4)))
        >>> y, h = gru(np.ones((5, 2)), offsets=[0, 3, 5])
        >>> y.shape, h.shape
        ((5, 4), (2, 4))
        """
        return GRUOutput(*self._network.run(x, offsets, h0, out))

    def final_state(
        self, x: ArrayLike, offsets: ArrayLike | None = None, h0: ArrayLike | None = None
    ) -> Array:
        """Compute only each sequence's last state, storing no `y`.

        Parameters
        ----------
        x, offsets, h0
            As in a call of the model.

        Returns
        -------
        (B, H) ndarray, or (H,) for one sequence without offsets

        Examples
        --------
        >>> gru = sk.GRU(np.ones((12, 2)), np.ones((12, 4)))
        >>> gru.final_state(np.ones((5, 2)), offsets=[0, 3, 5]).shape
        (2, 4)
        """
        final: Array = self._network.final_state(x, offsets, h0)
        return final

    def step(self, x: ArrayLike, h: ArrayLike, *, out: Array | None = None) -> Array:
        """Advance each sequence by one row.

        Parameters
        ----------
        x : (B, E) or (E,) array_like
        h : (B, H) or (H,) array_like
        out : ndarray, optional
            Receives the result, and may be `h` itself.

        Returns
        -------
        (B, H) or (H,) ndarray

        Examples
        --------
        >>> gru = sk.GRU(np.zeros((3, 1)), np.zeros((3, 1)))
        >>> h = np.array([0.8])
        >>> gru.step([1.0], h, out=h)
        array([0.4])
        """
        final: Array = self._network.step(x, h, out)
        return final


class _Trainable(_Calls, OfFeatures["EmbeddedGRU"], Generic[_Gradients]):
    """A GRU or a stack of them."""

    __slots__ = ()

    def vjp(
        self, x: ArrayLike, offsets: ArrayLike | None = None, h0: ArrayLike | None = None
    ) -> ResultAndBackward[GRUOutput, Backward[_Gradients]]:
        """Run over whole sequences, and return a function for the gradients.

        It keeps a copy of `x`, and 5H numbers per row and GRU, for as long as `backward` lives.

        Parameters
        ----------
        x, offsets, h0
            As in a call of the model.

        Returns
        -------
        result : (y, h)
        backward : callable
            ``backward(grad_y=None, grad_h=None)`` gives the gradients of ``(x, h0, weight_ih,
            weight_hh, bias_ih, bias_hh)``, with None for what was not given. A stack gives
            ``(x, h0, weights)``, with those four for each GRU, in state order. It may be called
            more than once.

        Examples
        --------
        >>> gru = sk.GRU(np.zeros((3, 1)), np.zeros((3, 1)))
        >>> (y, h), backward = gru.vjp([[1.0], [1.0]], h0=[0.8])
        >>> backward(grad_h=[1.0]).h0
        array([0.25])
        """
        y, h, tape = _core.record(self._network, x, offsets, h0)

        def backward(grad_y: ArrayLike | None = None, grad_h: ArrayLike | None = None) -> Any:
            return self._backward(tape, grad_y, grad_h)

        return ResultAndBackward(GRUOutput(y, h), backward)


class GRU(_Trainable[GRUGradients], Layer[GRUWeights]):
    """One GRU layer in one direction. It copies and prepares its weights once, and is immutable.

    With gate activation ``f`` and activation ``g``::

        r = f(Wr x + br + Ur h + cr)
        z = f(Wz x + bz + Uz h + cz)
        n = g(Wn x + bn + r * (Un h + cn))      if reset_after
        n = g(Wn x + bn + Un (r * h) + cn)      otherwise
        h = z * h + (1 - z) * n                 if update_keeps_state
        h = (1 - z) * h + z * n                 otherwise

    Parameters
    ----------
    weight_ih : (3H, E) array_like
    weight_hh : (3H, H) array_like
        W and U in PyTorch's layout, with row blocks reset, update, candidate. They set the dtype:
        float32 if both are float32 or narrower floats, else float64.
    bias_ih, bias_hh : (3H,) array_like, optional
        b and c.
    reset_after, update_keeps_state : bool
        The defaults are PyTorch's and Keras's.
    gate_activation, activation : {"identity", "sigmoid", "tanh", "relu", "hard_sigmoid"}
        The last is ``clip(0.2 * x + 0.5, 0, 1)``.
    preactivation_clip : float, optional
        Bounds the arguments of f and g, as ONNX's ``clip`` does.
    reverse : bool
        Walk each sequence from its end. `y` stays in input order.
    precision : {"full", "int16", "int8"}
        The integer precisions are for faster, approximate inference, and need no calibration.
        States and gates are then float32, and there is no `vjp`.
    batch_first : bool or None
        Whether input without offsets is (B, T, E) or (T, B, E). None refuses such input.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> gru = sk.GRU(rng.normal(size=(48, 8)), rng.normal(size=(48, 16)))
    >>> gru
    GRU(input_size=8, hidden_size=16, dtype=float64)
    >>> gru(rng.normal(size=(10, 8)), offsets=[0, 7, 10]).h.shape
    (2, 16)
    """

    __slots__ = ()

    def __init__(
        self,
        weight_ih: ArrayLike,
        weight_hh: ArrayLike,
        bias_ih: ArrayLike | None = None,
        bias_hh: ArrayLike | None = None,
        *,
        reset_after: bool = True,
        update_keeps_state: bool = True,
        gate_activation: Activation = "sigmoid",
        activation: Activation = "tanh",
        preactivation_clip: float | None = None,
        reverse: bool = False,
        precision: Precision = "full",
        batch_first: bool | None = True,
    ) -> None:
        flags = {"reset_after": reset_after, "update_keeps_state": update_keeps_state}
        bound = _core.make_gru(
            [weight_ih, weight_hh, bias_ih, bias_hh],
            **flags,
            gate_activation=gate_activation,
            activation=activation,
            preactivation_clip=preactivation_clip,
            reverse=reverse,
            precision=precision,
        )
        self._adopt(bound, batch_first, **flags)

    reset_after: bool = option("reset_after")
    update_keeps_state: bool = option("update_keeps_state")

    def with_weights(
        self,
        weight_ih: Replacement = ...,
        weight_hh: Replacement = ...,
        bias_ih: Replacement = ...,
        bias_hh: Replacement = ...,
    ) -> Self:
        """Make a GRU with other weights. It keeps those that are left out; None drops a bias.

        Examples
        --------
        >>> gru = sk.GRU(np.ones((3, 1)), np.ones((3, 1)), reverse=True)
        >>> gru.with_weights(np.ones((3, 5)))
        GRU(input_size=5, hidden_size=1, dtype=float64, reverse=True)
        """
        return self._changed(
            weight_ih=weight_ih, weight_hh=weight_hh, bias_ih=bias_ih, bias_hh=bias_hh
        )


class GRUStack(_Trainable[StackGradients], Stack[GRU, GRUWeights]):
    """GRU layers of one hidden size and dtype, each feeding the next.

    It has the calls of a `GRU`. Its states gain a leading axis with one entry per GRU, layer by
    layer and forward before backward, as in PyTorch. `step` needs every GRU to walk forward.

    Parameters
    ----------
    layers : iterable of GRU or (GRU, GRU)
        A pair is a forward GRU and one with ``reverse=True``. Their outputs lie side by side.

    Examples
    --------
    >>> weights = np.ones((12, 2)), np.ones((12, 4))
    >>> both_ways = sk.GRU(*weights), sk.GRU(*weights, reverse=True)
    >>> stack = sk.GRUStack([both_ways, sk.GRU(np.ones((12, 8)), np.ones((12, 4)))])
    >>> y, h = stack(np.ones((5, 2)), offsets=[0, 3, 5])
    >>> y.shape, h.shape
    ((5, 4), (3, 2, 4))
    """

    __slots__ = ()


class EmbeddedGRU(_Calls, Embedded[GRU | GRUStack]):
    """A GRU or stack that takes integer token ids in place of rows; see `GRU.with_embedding`.

    Each token's input projection is computed once, and stored as 3H numbers beside a copy of the
    table. Results have the same bits as running the model on ``table[ids]``. In its calls, `x` has
    no axis of width E.

    Parameters
    ----------
    model : GRU or GRUStack
    table : (tokens, E) array_like

    Examples
    --------
    >>> model = sk.EmbeddedGRU(sk.GRU(np.ones((12, 2)), np.ones((12, 4))), np.ones((100, 2)))
    >>> model.step(42, np.zeros(4)).shape
    (4,)
    """

    __slots__ = ()


CELLS["GRU"] = _Calls._cell = Cell(
    phrase="a GRU",
    blocks=3,
    state_count=1,
    state=tuple,
    layer=GRU,
    stack=GRUStack,
    embedded=EmbeddedGRU,
    weights=GRUWeights,
    gradients=GRUGradients,
    stack_gradients=StackGradients,
)
