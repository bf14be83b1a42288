"""LSTM layers, stacks of them, and both behind an embedding."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeAlias, TypeVar

from numpy.typing import ArrayLike

from seqkern import _core
from seqkern._immutable import Replacement
from seqkern._results import ResultAndBackward
from seqkern._types import Activation, Array, Precision
from seqkern.recurrent._models import CELLS, Cell, Embedded, Layer, Model, OfFeatures, Stack

_Gradients = TypeVar("_Gradients", covariant=True)
Pair: TypeAlias = Sequence[ArrayLike | None]


class LSTMState(NamedTuple):
    """The output and the cell state."""

    h: Array
    c: Array


class LSTMOutput(NamedTuple):
    """The output after each row, and each sequence's last state."""

    y: Array
    state: LSTMState


class LSTMWeights(NamedTuple):
    """One LSTM's weights in PyTorch's layout. One that was not given is None."""

    weight_ih: Array
    weight_hh: Array
    bias_ih: Array | None
    bias_hh: Array | None
    weight_hr: Array | None
    peephole: Array | None


class LSTMGradients(NamedTuple):
    """The gradients of an LSTM's inputs. Each is None if that input was not given."""

    x: Array
    state: LSTMState | None
    weight_ih: Array
    weight_hh: Array
    bias_ih: Array | None
    bias_hh: Array | None
    weight_hr: Array | None
    peephole: Array | None


class LSTMStackGradients(NamedTuple):
    """The gradients of a stack's inputs, with one entry of `weights` per LSTM, in state order."""

    x: Array
    state: LSTMState | None
    weights: list[LSTMWeights]


class Backward(Protocol[_Gradients]):
    """Maps the gradients of `y` and `state`, zeros by default, to those of the inputs."""

    def __call__(
        self, grad_y: ArrayLike | None = None, grad_state: Pair | None = None
    ) -> _Gradients: ...


class _Calls(Model):
    """The inference calls of all LSTM models."""

    __slots__ = ()

    def __call__(
        self,
        x: ArrayLike,
        offsets: ArrayLike | None = None,
        state: Pair | None = None,
        *,
        out: Array | None = None,
    ) -> LSTMOutput:
        """Run over whole sequences. P is H unless there is a projection.

        Parameters
        ----------
        x, offsets, out
            As for a `GRU`.
        state : pair (h, c) of (B, P) and (B, H) array_like, optional
            Each sequence's first state. An array without the axis B serves all sequences, and
            None is zeros.

        Returns
        -------
        y : (rows, P) or (B, T, P) ndarray
            The output h after each row, in input order.
        state : (h, c)
            Each sequence's last state, which for an empty one is its first.

        Examples
        --------
        >>> lstm = sk.LSTM(np.ones((16, 2)), np.ones((16, 4)))
        >>> y, (h, c) = lstm(np.ones((5, 2)), offsets=[0, 3, 5])
        >>> y.shape, h.shape, c.shape
        ((5, 4), (2, 4), (2, 4))
        """
        return LSTMOutput(*self._network.run(x, offsets, state, out))

    def final_state(
        self, x: ArrayLike, offsets: ArrayLike | None = None, state: Pair | None = None
    ) -> LSTMState:
        """Compute only each sequence's last state, storing no `y`.

        Examples
        --------
        >>> lstm = sk.LSTM(np.ones((16, 2)), np.ones((16, 4)))
        >>> lstm.final_state(np.ones((5, 2)), offsets=[0, 3, 5]).h.shape
        (2, 4)
        """
        final: LSTMState = self._network.final_state(x, offsets, state)
        return final

    def step(self, x: ArrayLike, state: Pair, *, out: Sequence[Array] | None = None) -> LSTMState:
        """Advance each sequence by one row.

        Parameters
        ----------
        x : (B, E) or (E,) array_like
        state : pair (h, c)
        out : pair of ndarray, optional
            Receives the result, and may be `state` itself.

        Returns
        -------
        (h, c)

        Examples
        --------
        >>> lstm = sk.LSTM(np.zeros((4, 1)), np.zeros((4, 1)))
        >>> state = np.zeros(1), np.array([0.8])
        >>> lstm.step([1.0], state, out=state).c
        array([0.4])
        """
        final: LSTMState = self._network.step(x, state, out)
        return final


class _Trainable(_Calls, OfFeatures["EmbeddedLSTM"], Generic[_Gradients]):
    """An LSTM or a stack of them."""

    __slots__ = ()

    def vjp(
        self, x: ArrayLike, offsets: ArrayLike | None = None, state: Pair | None = None
    ) -> ResultAndBackward[LSTMOutput, Backward[_Gradients]]:
        """Run over whole sequences, and return a function for the gradients.

        It keeps a copy of `x`, and 6H numbers per row and LSTM (and P for a projection), for as
        long as `backward` lives.

        Returns
        -------
        result : (y, state)
        backward : callable
            ``backward(grad_y=None, grad_state=None)`` gives the gradients of ``(x, state,
            *weights)``, with None for what was not given. A stack gives ``(x, state, weights)``,
            with those of each LSTM, in state order. `grad_state` is a pair, of which either may be
            None. It may be called repeatedly.

        Examples
        --------
        >>> lstm = sk.LSTM(np.zeros((4, 1)), np.zeros((4, 1)))
        >>> (y, state), backward = lstm.vjp([[1.0], [1.0]], state=([0.0], [0.8]))
        >>> backward(grad_state=(None, [1.0])).state.c
        array([0.25])
        """
        y, final, tape = _core.record(self._network, x, offsets, state)

        def backward(grad_y: ArrayLike | None = None, grad_state: Pair | None = None) -> Any:
            return self._backward(tape, grad_y, grad_state)

        return ResultAndBackward(LSTMOutput(y, final), backward)


class LSTM(_Trainable[LSTMGradients], Layer[LSTMWeights]):
    """One LSTM layer in one direction. It copies and prepares its weights once, and is immutable.

    With gate activation ``f``, activation ``g``, and ``b`` the sum of both biases::

        i = f(Wi x + Ui h + bi + pi * c)
        k = f(Wf x + Uf h + bf + pf * c)
        c = k * c + i * g(Wg x + Ug h + bg)
        o = f(Wo x + Uo h + bo + po * c)
        h = o * g(c), times weight_hr if there is one

    Parameters
    ----------
    weight_ih : (4H, E) array_like
    weight_hh : (4H, H) array_like, or (4H, P) with a projection
        W and U in PyTorch's layout, with row blocks input, forget, candidate, output. The
        matrices set the dtype: float32 if all are float32 or narrower floats, else float64.
    bias_ih, bias_hh : (4H,) array_like, optional
    weight_hr : (P, H) array_like, optional
        Projects the output.
    peephole : (3, H) array_like, optional
        p for the input, forget and output gates.
    preactivation_clip : float, optional
        Bounds the arguments of the gates and the candidate, as ONNX's ``clip`` does. The cell
        state is never clipped.
    gate_activation, activation, reverse, precision, batch_first
        As for a `GRU`.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> lstm = sk.LSTM(rng.normal(size=(64, 8)), rng.normal(size=(64, 16)))
    >>> lstm
    LSTM(input_size=8, hidden_size=16, dtype=float64)
    >>> lstm(rng.normal(size=(10, 8)), offsets=[0, 7, 10]).state.h.shape
    (2, 16)
    """

    __slots__ = ()

    def __init__(
        self,
        weight_ih: ArrayLike,
        weight_hh: ArrayLike,
        bias_ih: ArrayLike | None = None,
        bias_hh: ArrayLike | None = None,
        weight_hr: ArrayLike | None = None,
        peephole: ArrayLike | None = None,
        *,
        gate_activation: Activation = "sigmoid",
        activation: Activation = "tanh",
        preactivation_clip: float | None = None,
        reverse: bool = False,
        precision: Precision = "full",
        batch_first: bool | None = True,
    ) -> None:
        bound = _core.make_lstm(
            [weight_ih, weight_hh, bias_ih, bias_hh, weight_hr, peephole],
            gate_activation=gate_activation,
            activation=activation,
            preactivation_clip=preactivation_clip,
            reverse=reverse,
            precision=precision,
        )
        self._adopt(bound, batch_first)

    def with_weights(
        self,
        weight_ih: Replacement = ...,
        weight_hh: Replacement = ...,
        bias_ih: Replacement = ...,
        bias_hh: Replacement = ...,
        weight_hr: Replacement = ...,
        peephole: Replacement = ...,
    ) -> Self:
        """Make an LSTM with other weights. It keeps those that are left out; None drops one.

        Examples
        --------
        >>> lstm = sk.LSTM(np.ones((4, 1)), np.ones((4, 1)), reverse=True)
        >>> lstm.with_weights(np.ones((4, 5)))
        LSTM(input_size=5, hidden_size=1, dtype=float64, reverse=True)
        """
        given = weight_ih, weight_hh, bias_ih, bias_hh, weight_hr, peephole
        return self._changed(**dict(zip(LSTMWeights._fields, given, strict=True)))


class LSTMStack(_Trainable[LSTMStackGradients], Stack[LSTM, LSTMWeights]):
    """LSTM layers of one hidden size, output size and dtype, each feeding the next.

    It has the calls of an `LSTM`. Both arrays of a state gain a leading axis, as for a `GRUStack`.

    Parameters
    ----------
    layers : iterable of LSTM or (LSTM, LSTM)
        A pair is a forward LSTM and one with ``reverse=True``. Their outputs lie side by side.

    Examples
    --------
    >>> weights = np.ones((16, 2)), np.ones((16, 4))
    >>> stack = sk.LSTMStack([(sk.LSTM(*weights), sk.LSTM(*weights, reverse=True))])
    >>> y, (h, c) = stack(np.ones((5, 2)), offsets=[0, 3, 4, 5])
    >>> y.shape, h.shape
    ((5, 8), (2, 3, 4))
    """

    __slots__ = ()


class EmbeddedLSTM(_Calls, Embedded[LSTM | LSTMStack]):
    """An LSTM or stack that takes integer token ids in place of rows, as an `EmbeddedGRU` does.

    Parameters
    ----------
    model : LSTM or LSTMStack
    table : (tokens, E) array_like
        It is stored beside 4H numbers a token.

    Examples
    --------
    >>> model = sk.EmbeddedLSTM(sk.LSTM(np.ones((16, 2)), np.ones((16, 4))), np.ones((100, 2)))
    >>> model.final_state([42, 7]).h.shape
    (4,)
    """

    __slots__ = ()


CELLS["LSTM"] = _Calls._cell = Cell(
    phrase="an LSTM",
    blocks=4,
    state_count=2,
    state=LSTMState,
    layer=LSTM,
    stack=LSTMStack,
    embedded=EmbeddedLSTM,
    weights=LSTMWeights,
    gradients=LSTMGradients,
    stack_gradients=LSTMStackGradients,
)
