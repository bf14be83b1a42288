"""GRU layers and stacks of them."""

from collections.abc import Iterable
from typing import Any, Generic, Literal, NamedTuple, Protocol, Self, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from seqkern import _core
from seqkern._types import Activation, Array

Precision: TypeAlias = Literal["full", "int16", "int8"]
Level: TypeAlias = "GRU | tuple[GRU, GRU]"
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


class ResultAndBackward(NamedTuple, Generic[_Gradients]):
    """The results of ``vjp``."""

    result: GRUOutput
    backward: Backward[_Gradients]


class _Model:
    """The inference calls that all GRU models share."""

    __slots__ = ("__weakref__", "_levels", "_network")
    _levels: list[tuple[_core.Cell, ...]]
    _network: _core.Network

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
            A ragged batch's values. Without `offsets`, one sequence or B of equal length.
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
        return self._network.final_state(x, offsets, h0)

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
        return self._network.step(x, h, out)

    def __getstate__(self) -> dict[str, Any]:
        """The constructor's arguments. Prepared weights depend on the CPU, so none are stored."""
        raise NotImplementedError

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        type(self).__init__(self, **arguments)


class _FeatureModel(_Model):
    """A model whose input rows are vectors."""

    __slots__ = ()

    def with_embedding(self, table: ArrayLike) -> "EmbeddedGRU":
        """Make a model that takes token ids in place of rows.

        Parameters
        ----------
        table : (tokens, E) array_like

        Returns
        -------
        EmbeddedGRU

        Examples
        --------
        >>> gru = sk.GRU(np.ones((12, 2)), np.ones((12, 4)))
        >>> model = gru.with_embedding(np.ones((100, 2)))
        >>> model([7, 99, 0], offsets=[0, 2, 3]).y.shape
        (3, 4)
        """
        assert isinstance(self, GRU | GRUStack)
        return EmbeddedGRU(self, table)


def _option(name: str) -> Any:
    return property(lambda self: self._options[name], doc=f"The constructor's `{name}`.")


class GRU(_FeatureModel):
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
    gate_activation, activation : {"identity", "sigmoid", "tanh", "relu"}
    preactivation_clip : float, optional
        Bounds the arguments of f and g, as ONNX's ``clip`` does.
    reverse : bool
        Walk each sequence from its end. `y` stays in input order.
    precision : {"full", "int16", "int8"}
        The integer precisions are for faster, approximate inference, and need no calibration.
        States and gates are then float32, and there is no `vjp`.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> gru = sk.GRU(rng.normal(size=(48, 8)), rng.normal(size=(48, 16)))
    >>> gru
    GRU(input_size=8, hidden_size=16, dtype=float64)
    >>> gru(rng.normal(size=(10, 8)), offsets=[0, 7, 10]).h.shape
    (2, 16)
    """

    __slots__ = ("_options", "_weights")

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
    ) -> None:
        cell = _core.make_cell(
            weight_ih,
            weight_hh,
            bias_ih,
            bias_hh,
            reset_after=reset_after,
            update_keeps_state=update_keeps_state,
            gate_activation=gate_activation,
            activation=activation,
            preactivation_clip=preactivation_clip,
            reverse=reverse,
            precision=precision,
        )
        self._options = cell.options()
        self._weights = GRUWeights(*cell.weights)
        self._levels = [(cell,)]
        self._network = _core.Network(self._levels, stacked=False)

    reset_after: bool = _option("reset_after")
    update_keeps_state: bool = _option("update_keeps_state")
    gate_activation: Activation = _option("gate_activation")
    activation: Activation = _option("activation")
    preactivation_clip: float | None = _option("preactivation_clip")
    reverse: bool = _option("reverse")
    precision: Precision = _option("precision")

    @property
    def weights(self) -> GRUWeights:
        """Read-only ``(weight_ih, weight_hh, bias_ih, bias_hh)``."""
        return self._weights

    @property
    def input_size(self) -> int:
        """E, the width of an input row."""
        return int(self._weights.weight_ih.shape[1])

    @property
    def hidden_size(self) -> int:
        """H, the width of a state."""
        return int(self._weights.weight_hh.shape[1])

    @property
    def dtype(self) -> np.dtype[Any]:
        """float32 or float64: the type of all arithmetic and results."""
        return self._levels[0][0].dtype

    def vjp(
        self, x: ArrayLike, offsets: ArrayLike | None = None, h0: ArrayLike | None = None
    ) -> ResultAndBackward[GRUGradients]:
        """Run over whole sequences, and return a function for the gradients.

        It keeps 5H numbers per row for as long as `backward` lives.

        Parameters
        ----------
        x, offsets, h0
            As in a call of the model. They must not change before `backward` runs.

        Returns
        -------
        result : (y, h)
        backward : callable
            ``backward(grad_y=None, grad_h=None)`` gives the gradients of ``(x, h0, weight_ih,
            weight_hh, bias_ih, bias_hh)``, with None for what was not given. It may be called more
            than once.

        Examples
        --------
        >>> gru = sk.GRU(np.zeros((3, 1)), np.zeros((3, 1)))
        >>> (y, h), backward = gru.vjp([[1.0], [1.0]], h0=[0.8])
        >>> backward(grad_h=[1.0]).h0
        array([0.25])
        """
        y, h, tape = _core.record(self._network, x, offsets, h0)

        def backward(
            grad_y: ArrayLike | None = None, grad_h: ArrayLike | None = None
        ) -> GRUGradients:
            grad_x, grad_h0, (weights,) = tape.backward(grad_y, grad_h)
            return GRUGradients(grad_x, grad_h0, *weights)

        return ResultAndBackward(GRUOutput(y, h), backward)

    def with_weights(
        self,
        weight_ih: ArrayLike,
        weight_hh: ArrayLike,
        bias_ih: ArrayLike | None = None,
        bias_hh: ArrayLike | None = None,
    ) -> Self:
        """Make a GRU with the same options and other weights. A bias that is left out is dropped.

        Examples
        --------
        >>> gru = sk.GRU(np.ones((3, 1)), np.ones((3, 1)), reverse=True)
        >>> gru.with_weights(np.ones((6, 5)), np.ones((6, 2)))
        GRU(input_size=5, hidden_size=2, dtype=float64, reverse=True)
        """
        return type(self)(weight_ih, weight_hh, bias_ih, bias_hh, **self._options)

    def with_precision(self, name: Precision) -> Self:
        """Make a copy that computes at another precision.

        Examples
        --------
        >>> sk.GRU(np.ones((3, 1)), np.ones((3, 1))).with_precision("int8")
        GRU(input_size=1, hidden_size=1, dtype=float32, precision='int8')
        """
        return type(self)(**{**self.__getstate__(), "precision": name})

    def __getstate__(self) -> dict[str, Any]:
        return {**self._weights._asdict(), **self._options}

    def __repr__(self) -> str:
        defaults = GRU.__init__.__kwdefaults__ or {}
        changed = "".join(f", {k}={v!r}" for k, v in self._options.items() if v != defaults[k])
        return (
            f"GRU(input_size={self.input_size}, hidden_size={self.hidden_size}, "
            f"dtype={self.dtype}{changed})"
        )


def _directions(layer: object, name: str) -> tuple[GRU, ...]:
    if isinstance(layer, GRU):
        return (layer,)
    if not (
        isinstance(layer, tuple | list)
        and len(layer) == 2
        and all(isinstance(g, GRU) for g in layer)
    ):
        raise TypeError(
            f"{name} must be a GRU or a (forward, backward) pair of them, not {layer!r}"
        )
    if layer[0].reverse or not layer[1].reverse:
        raise ValueError(
            f"{name} must be (forward, backward), but its GRUs have "
            f"reverse={layer[0].reverse} and reverse={layer[1].reverse}"
        )
    return tuple(layer)


class GRUStack(_FeatureModel):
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

    __slots__ = ("_grus",)

    def __init__(self, layers: Iterable[Level]) -> None:
        self._grus = [_directions(layer, f"layers[{i}]") for i, layer in enumerate(layers)]
        if not self._grus:
            raise ValueError("layers is empty; a stack needs at least one GRU")
        inputs = self.input_size
        for i, level in enumerate(self._grus):
            wanted = {"input_size": inputs, "hidden_size": self.hidden_size, "dtype": self.dtype}
            for gru in level:
                for name, value in wanted.items():
                    if getattr(gru, name) != value:
                        raise ValueError(
                            f"layers[{i}] has {name} {getattr(gru, name)}, but needs {value}"
                        )
            inputs = len(level) * self.hidden_size
        self._levels = [tuple(gru._levels[0][0] for gru in level) for level in self._grus]
        self._network = _core.Network(self._levels, stacked=True)

    @property
    def layers(self) -> tuple[Level, ...]:
        """The layers, as given to the constructor."""
        return tuple(level[0] if len(level) == 1 else (level[0], level[1]) for level in self._grus)

    @property
    def input_size(self) -> int:
        """E, the width of an input row."""
        return self._grus[0][0].input_size

    @property
    def hidden_size(self) -> int:
        """H, the width of each GRU's state."""
        return self._grus[0][0].hidden_size

    @property
    def dtype(self) -> np.dtype[Any]:
        """float32 or float64: the type of all arithmetic and results."""
        return self._grus[0][0].dtype

    def vjp(
        self, x: ArrayLike, offsets: ArrayLike | None = None, h0: ArrayLike | None = None
    ) -> ResultAndBackward[StackGradients]:
        """As `GRU.vjp`, but `backward` gives the gradients of ``(x, h0, weights)``.

        ``weights`` has a ``(weight_ih, weight_hh, bias_ih, bias_hh)`` per GRU, in state order.

        Examples
        --------
        >>> stack = sk.GRUStack([sk.GRU(np.ones((6, 2)), np.ones((6, 2)))] * 3)
        >>> (y, h), backward = stack.vjp(np.ones((5, 2)))
        >>> [each.weight_ih.shape for each in backward(np.ones_like(y)).weights]
        [(6, 2), (6, 2), (6, 2)]
        """
        y, h, tape = _core.record(self._network, x, offsets, h0)

        def backward(
            grad_y: ArrayLike | None = None, grad_h: ArrayLike | None = None
        ) -> StackGradients:
            grad_x, grad_h0, weights = tape.backward(grad_y, grad_h)
            return StackGradients(grad_x, grad_h0, [GRUWeights(*each) for each in weights])

        return ResultAndBackward(GRUOutput(y, h), backward)

    def with_precision(self, name: Precision) -> Self:
        """Make a copy whose GRUs all compute at another precision.

        Examples
        --------
        >>> stack = sk.GRUStack([sk.GRU(np.ones((3, 1)), np.ones((3, 1)))])
        >>> stack.with_precision("int16").layers[0].precision
        'int16'
        """
        return type(self)(
            layer.with_precision(name)
            if isinstance(layer, GRU)
            else (layer[0].with_precision(name), layer[1].with_precision(name))
            for layer in self.layers
        )

    def __getstate__(self) -> dict[str, Any]:
        return {"layers": self.layers}

    def __repr__(self) -> str:
        return f"GRUStack({list(self.layers)!r})"


class EmbeddedGRU(_Model):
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

    __slots__ = ("_model", "_table")

    def __init__(self, model: GRU | GRUStack, table: ArrayLike) -> None:
        if not isinstance(model, GRU | GRUStack):
            raise TypeError(f"model must be a GRU or a GRUStack, not {type(model).__name__}")
        first, *rest = model._levels
        self._model = model
        self._table = _core.embedding_table(first[0], table)
        self._levels = [tuple(_core.embed_cell(cell, self._table) for cell in first), *rest]
        self._network = _core.Network(self._levels, stacked=isinstance(model, GRUStack))

    @property
    def hidden_size(self) -> int:
        """H, the width of each GRU's state."""
        return self._model.hidden_size

    @property
    def dtype(self) -> np.dtype[Any]:
        """float32 or float64: the type of all arithmetic and results."""
        return self._model.dtype

    def with_precision(self, name: Precision) -> Self:
        """Make a copy that computes at another precision.

        Examples
        --------
        >>> model = sk.GRU(np.ones((3, 1)), np.ones((3, 1))).with_embedding(np.ones((9, 1)))
        >>> model.with_precision("int16").dtype
        dtype('float32')
        """
        return type(self)(self._model.with_precision(name), self._table)

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self._model, "table": self._table}

    def __repr__(self) -> str:
        return f"EmbeddedGRU({self._model!r}, tokens={len(self._table)})"
