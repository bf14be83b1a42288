"""What the models of every cell share: a layer, a stack, and either behind an embedding."""

from collections.abc import Iterable
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from seqkern import _core
from seqkern._formats import Formats, counts_of, shares_of
from seqkern._immutable import Immutable, option, views
from seqkern._types import Activation, Array, Precision

Weights = TypeVar("Weights", bound=tuple[Any, ...])
OneLayer = TypeVar("OneLayer", bound="Layer[Any]")
Inner = TypeVar("Inner", bound="Model")
WithEmbedding = TypeVar("WithEmbedding")


class Cell(NamedTuple):
    """What tells one kind of cell from another, and its classes."""

    phrase: str  # for messages
    blocks: int  # how many blocks of H rows its matrices have: the gates and the candidate
    state_count: int
    state: type  # the tuple type that holds a state of several arrays
    layer: type[Any]
    stack: type[Any]
    embedded: type[Any]
    weights: type[Any]
    gradients: type[Any]
    stack_gradients: type[Any]


# By the name of the layer's class. Each cell's module adds its own.
CELLS: dict[str, Cell] = {}


class Model(Immutable):
    """A checked network of prepared layers."""

    __slots__ = ("_first", "_levels", "_network")
    _first: "Layer[Any]"
    _levels: list[tuple[_core.BoundLayer, ...]]
    _network: _core.Network
    _cell: ClassVar[Cell]

    def _connect(
        self, first: "Layer[Any]", levels: list[tuple[_core.BoundLayer, ...]], stacked: bool
    ) -> None:
        """Make the network of these levels. `first` is the layer that gives sizes and options."""
        self._network = _core.Network(levels, stacked, first.batch_first, self._cell.state)
        self._levels = levels
        if first is not self:  # a cycle would keep the weights until the next collection
            self._first = first

    def step_streams(self, x: ArrayLike, states: Any, streams: ArrayLike) -> Array:
        """Advance some of many stored states in place, such as those of a service's users.

        Parameters
        ----------
        x : (K, E) array_like
            Row ``k`` advances stream ``streams[k]``. A repeated stream takes its rows in order.
        states : ndarray, or for an LSTM a pair (h, c) of them
            Shaped as for a batch of all streams, and of the model's dtype.
        streams : (K,) array_like of int

        Returns
        -------
        (K, H) ndarray
            Each row's output.

        Examples
        --------
        >>> gru = sk.GRU(np.zeros((3, 1)), np.zeros((3, 1)))
        >>> states = np.full((3, 1), 0.8)
        >>> gru.step_streams([[1.0], [1.0], [1.0]], states, [2, 0, 2]).ravel()
        array([0.4, 0.4, 0.2])
        >>> states.ravel()
        array([0.4, 0.8, 0.2])
        """
        return self._network.step_streams(x, states, streams)

    def formats(self) -> Formats:
        """Give for each weight matrix the share of the rows so far that each format has taken.

        A small matrix stays in float32, and a row whose error would be too large takes a finer
        format than `precision`. A layer's rows include those of the stacks that hold it.

        Examples
        --------
        >>> sk.GRU(np.ones((192, 8)), np.ones((192, 64)), precision="int8").formats()
        {'weight_ih': {'full': 1.0}, 'weight_hh': {'int8': 1.0}}
        """
        return shares_of(counts_of("", self._network))

    @property
    def hidden_size(self) -> int:
        """H, the number of units in each layer."""
        return self._first.hidden_size

    @property
    def output_size(self) -> int:
        """The width of a row of `y`: H or a projection's P, and twice that for both directions."""
        return self._network.output_size

    @property
    def precision(self) -> Precision | None:
        """The precision of its layers, or None if a stack's differ."""
        names = {layer.options()["precision"] for level in self._levels for layer in level}
        return None if len(names) > 1 else names.pop()

    @property
    def batch_first(self) -> bool | None:
        """How input without offsets is read: (B, T, ...) if True, (T, B, ...) if False."""
        return self._first.batch_first

    @property
    def dtype(self) -> np.dtype[Any]:
        """float32 or float64: the type of all arithmetic and results."""
        return self._levels[0][0].dtype


class OfFeatures(Model, Generic[WithEmbedding]):
    """A model whose input rows are vectors."""

    __slots__ = ()

    def with_embedding(self, table: ArrayLike) -> WithEmbedding:
        """Make a model that takes token ids in place of rows.

        Parameters
        ----------
        table : (tokens, E) array_like

        Returns
        -------
        EmbeddedGRU or EmbeddedLSTM

        Examples
        --------
        >>> gru = sk.GRU(np.ones((12, 2)), np.ones((12, 4)))
        >>> model = gru.with_embedding(np.ones((100, 2)))
        >>> model([7, 99, 0], offsets=[0, 2, 3]).y.shape
        (3, 4)
        """
        embedded: WithEmbedding = self._cell.embedded(self, table)
        return embedded

    def _backward(self, tape: _core.Tape, grad_y: ArrayLike | None, grad_state: object) -> Any:
        """Run the backward pass, and name its gradients."""
        grad_x, grad_initial, by_layer = tape.backward(grad_y, grad_state)
        cell = self._cell
        weights = [cell.weights(*each[: len(cell.weights._fields)]) for each in by_layer]
        if isinstance(self, Stack):
            return cell.stack_gradients(grad_x, grad_initial, weights)
        return cell.gradients(grad_x, grad_initial, *weights[0])


class Layer(Model, Generic[Weights]):
    """One cell in one direction."""

    __slots__ = ("_options", "_weights")
    _weights: Weights

    def _adopt(self, bound: _core.BoundLayer, batch_first: object, **flags: object) -> None:
        """Finish a constructor with its prepared layer. `flags` are the cell's own options."""
        self._options = {name: bool(flag) for name, flag in flags.items()} | bound.options()
        self._options["batch_first"] = (
            None if batch_first is None else _core.read_flag(batch_first, "batch_first")
        )
        self._weights = self._cell.weights(*bound.weights[: len(self._cell.weights._fields)])
        self._connect(self, [(bound,)], stacked=False)

    gate_activation: Activation = option("gate_activation")
    activation: Activation = option("activation")
    preactivation_clip: float | None = option("preactivation_clip")
    reverse: bool = option("reverse")
    precision: Precision = option("precision")
    batch_first: bool | None = option("batch_first")

    @property
    def weights(self) -> Weights:
        """The constructor's arrays, read-only. One that was not given is None."""
        return type(self._weights)(*views(self._weights))

    @property
    def input_size(self) -> int:
        """E, the width of an input row."""
        return int(self._weights[0].shape[1])

    @property
    def hidden_size(self) -> int:
        """H, the number of units."""
        return self._levels[0][0].hidden_size

    def with_precision(self, name: Precision) -> Self:
        """Make a copy that computes at another precision.

        Examples
        --------
        >>> sk.GRU(np.ones((3, 1)), np.ones((3, 1))).with_precision("int8")
        GRU(input_size=1, hidden_size=1, dtype=float32, precision='int8')
        """
        return self._changed(precision=name)

    def __getstate__(self) -> dict[str, Any]:
        return {**self._weights._asdict(), **self._options}  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        sizes = {"input_size": self.input_size, "hidden_size": self.hidden_size}
        if getattr(self._weights, "weight_hr", None) is not None:
            sizes["output_size"] = self.output_size
        return self._describe({**sizes, "dtype": self.dtype}, self._options)


class Stack(Model, Generic[OneLayer, Weights]):
    """Levels of one layer, or of a forward and a backward one, each feeding the next."""

    __slots__ = ("_members",)

    def __init__(self, layers: Iterable[OneLayer | tuple[OneLayer, OneLayer]]) -> None:
        self._members = [self._directions(each, f"layers[{i}]") for i, each in enumerate(layers)]
        if not self._members:
            raise ValueError(
                f"layers is empty; a stack needs at least one {self._cell.layer.__name__}"
            )
        first = self._members[0][0]
        for i, level in enumerate(self._members):
            if other := [m.batch_first for m in level if m.batch_first != first.batch_first]:
                raise ValueError(
                    f"layers[{i}] has batch_first {other[0]}, but needs {first.batch_first}"
                )
        levels = [tuple(layer._levels[0][0] for layer in level) for level in self._members]
        self._connect(first, levels, stacked=True)

    def _directions(self, layer: Any, name: str) -> tuple[OneLayer, ...]:
        """Check one of the constructor's `layers`, and return its one or two directions."""
        kind = self._cell.layer
        pair = isinstance(layer, tuple | list) and len(layer) == 2
        members = tuple(layer) if pair else (layer,)
        if not all(isinstance(each, kind) for each in members):
            raise TypeError(
                f"{name} must be {self._cell.phrase} or a (forward, backward) pair of them, "
                f"not {layer!r}"
            )
        if pair and (members[0].reverse or not members[1].reverse):
            raise ValueError(
                f"{name} must be (forward, backward), but its {kind.__name__}s have "
                f"reverse={members[0].reverse} and reverse={members[1].reverse}"
            )
        return members

    @property
    def layers(self) -> tuple[OneLayer | tuple[OneLayer, OneLayer], ...]:
        """The layers, as given to the constructor."""
        return tuple(
            level[0] if len(level) == 1 else (level[0], level[1]) for level in self._members
        )

    @property
    def weights(self) -> list[Weights]:
        """Each layer's read-only weights, in state order."""
        return [layer.weights for level in self._members for layer in level]

    @property
    def input_size(self) -> int:
        """E, the width of an input row."""
        return self._first.input_size

    def _with_members(self, members: Iterable[OneLayer]) -> Self:
        """Make a stack of the same shape from other layers, given in state order."""
        each = iter(members)
        return type(self)(
            next(each) if len(level) == 1 else (next(each), next(each)) for level in self._members
        )

    def with_weights(self, *weights: Iterable[Any]) -> Self:
        """Make a stack with the same options and other weights.

        Parameters
        ----------
        *weights : tuple, or one list of them
            For each layer and direction, in state order, the arguments of its ``with_weights``.

        Examples
        --------
        >>> stack = sk.GRUStack([sk.GRU(np.ones((3, 1)), np.ones((3, 1)))] * 2)
        >>> halved = stack.with_weights([(w / 2, u / 2) for w, u, _, _ in stack.weights])
        >>> halved.weights[1].weight_hh.ravel()
        array([0.5, 0.5, 0.5])
        """
        given = [tuple(each) for each in weights]
        if len(given) == 1 and all(isinstance(each, tuple) for each in given[0]):
            given = list(given[0])
        members: list[Any] = [layer for level in self._members for layer in level]
        if len(given) != len(members):
            raise ValueError(
                f"weights must be {len(members)} tuples, one for each layer and direction, "
                f"not {len(given)}"
            )
        return self._with_members(m.with_weights(*w) for m, w in zip(members, given, strict=True))

    def with_precision(self, name: Precision) -> Self:
        """Make a copy whose layers all compute at another precision.

        Examples
        --------
        >>> stack = sk.GRUStack([sk.GRU(np.ones((3, 1)), np.ones((3, 1)))])
        >>> stack.with_precision("int16").layers[0].precision
        'int16'
        """
        return self._with_members(m.with_precision(name) for level in self._members for m in level)

    def __getstate__(self) -> dict[str, Any]:
        return {"layers": self.layers}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self.layers)!r})"


class Embedded(Model, Generic[Inner]):
    """A layer or stack that takes token ids."""

    __slots__ = ("_model", "_table")

    def __init__(self, model: Inner, table: ArrayLike) -> None:
        if not isinstance(model, OfFeatures) or model._cell is not self._cell:
            kind = self._cell.phrase
            raise TypeError(f"model must be {kind} or {kind}Stack, not {type(model).__name__}")
        first, *rest = model._levels
        self._model: Inner = model
        self._table = _core.embedding_table(first[0], table)
        # An input product's first format depends on the whole network, and the table must match.
        formats = [own for name, own, _ in model._network.count_rows() if "_ih" in name]
        pairs = zip(first, formats, strict=False)
        levels = [tuple(_core.embedded_layer(each, self._table, own) for each, own in pairs), *rest]
        layer = model if isinstance(model, Layer) else model._first
        self._connect(layer, levels, stacked=isinstance(model, Stack))

    @property
    def model(self) -> Inner:
        """The layer or stack that reads the embeddings."""
        return self._model

    @property
    def table(self) -> Array:
        """The read-only (tokens, E) embeddings."""
        return self._table.view()

    def with_precision(self, name: Precision) -> Self:
        """Make a copy that computes at another precision.

        Examples
        --------
        >>> model = sk.GRU(np.ones((3, 1)), np.ones((3, 1))).with_embedding(np.ones((9, 1)))
        >>> model.with_precision("int16").dtype
        dtype('float32')
        """
        return self._changed(model=self._model.with_precision(name))  # type: ignore[attr-defined]

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self._model, "table": self._table}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._model!r}, tokens={len(self._table)})"
