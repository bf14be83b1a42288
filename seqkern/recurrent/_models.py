"""What the models of every cell share: a layer, a stack, and either behind an embedding."""

from collections.abc import Iterable
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from seqkern import _core
from seqkern._formats import Formats, counts_of, shares_of
from seqkern._immutable import Immutable, option, views
from seqkern._types import Activation, Array, Precision

Weights = TypeVar("Weights", bound=tuple[Any, ...])
Cell = TypeVar("Cell", bound="Layer[Any]")
Inner = TypeVar("Inner", bound="Model")


class Model(Immutable):
    """A checked network of prepared layers."""

    __slots__ = ("_first", "_levels", "_network")
    _first: "Layer[Any]"
    _levels: list[tuple[_core.BoundLayer, ...]]
    _network: _core.Network
    _pair_type: ClassVar[type] = tuple  # of a state that is two arrays

    def _connect(
        self, first: "Layer[Any]", levels: list[tuple[_core.BoundLayer, ...]], stacked: bool
    ) -> None:
        self._network = _core.Network(levels, stacked, first.batch_first, self._pair_type)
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
    def batch_first(self) -> bool | None:
        """How input without offsets is read: (B, T, ...) if True, (T, B, ...) if False."""
        return self._first.batch_first

    @property
    def dtype(self) -> np.dtype[Any]:
        """float32 or float64: the type of all arithmetic and results."""
        return self._levels[0][0].dtype


class Layer(Model, Generic[Weights]):
    """One cell in one direction."""

    __slots__ = ("_options", "_weights")
    _weights: Weights

    def _adopt(
        self, bound: _core.BoundLayer, weights: Weights, batch_first: object, **flags: object
    ) -> None:
        self._options = {name: bool(flag) for name, flag in flags.items()} | bound.options()
        self._options["batch_first"] = (
            None if batch_first is None else _core.read_flag(batch_first, "batch_first")
        )
        self._weights = weights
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

    def _sizes(self) -> dict[str, object]:
        return {"input_size": self.input_size, "hidden_size": self.hidden_size}

    def __repr__(self) -> str:
        return self._describe({**self._sizes(), "dtype": self.dtype}, self._options)


class Stack(Model, Generic[Cell, Weights]):
    """Levels of one layer, or of a forward and a backward one, each feeding the next."""

    __slots__ = ("_cells",)
    _cell_type: ClassVar[type[Layer[Any]]]

    def __init__(self, layers: Iterable[Cell | tuple[Cell, Cell]]) -> None:
        self._cells = [self._directions(each, f"layers[{i}]") for i, each in enumerate(layers)]
        if not self._cells:
            raise ValueError(
                f"layers is empty; a stack needs at least one {self._cell_type.__name__}"
            )
        first = self._cells[0][0]
        for i, level in enumerate(self._cells):
            if other := [c.batch_first for c in level if c.batch_first != first.batch_first]:
                raise ValueError(
                    f"layers[{i}] has batch_first {other[0]}, but needs {first.batch_first}"
                )
        levels = [tuple(cell._levels[0][0] for cell in level) for level in self._cells]
        self._connect(first, levels, stacked=True)

    def _directions(self, layer: Any, name: str) -> tuple[Cell, ...]:
        kind = self._cell_type
        pair = isinstance(layer, tuple | list) and len(layer) == 2
        cells = tuple(layer) if pair else (layer,)
        if not all(isinstance(cell, kind) for cell in cells):
            raise TypeError(
                f"{name} must be {_with_article(kind)} or a (forward, backward) pair of them, "
                f"not {layer!r}"
            )
        if pair and (cells[0].reverse or not cells[1].reverse):
            raise ValueError(
                f"{name} must be (forward, backward), but its {kind.__name__}s have "
                f"reverse={cells[0].reverse} and reverse={cells[1].reverse}"
            )
        return cells

    @property
    def layers(self) -> tuple[Cell | tuple[Cell, Cell], ...]:
        """The layers, as given to the constructor."""
        return tuple(level[0] if len(level) == 1 else (level[0], level[1]) for level in self._cells)

    @property
    def weights(self) -> list[Weights]:
        """Each layer's read-only weights, in state order."""
        return [cell.weights for level in self._cells for cell in level]

    @property
    def input_size(self) -> int:
        """E, the width of an input row."""
        return self._first.input_size

    def _with_cells(self, cells: Iterable[Cell]) -> Self:
        each = iter(cells)
        return type(self)(
            next(each) if len(level) == 1 else (next(each), next(each)) for level in self._cells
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
        cells: list[Any] = [cell for level in self._cells for cell in level]
        if len(given) != len(cells):
            raise ValueError(
                f"weights must be {len(cells)} tuples, one for each layer and direction, "
                f"not {len(given)}"
            )
        return self._with_cells(c.with_weights(*w) for c, w in zip(cells, given, strict=True))

    def with_precision(self, name: Precision) -> Self:
        """Make a copy whose layers all compute at another precision.

        Examples
        --------
        >>> stack = sk.GRUStack([sk.GRU(np.ones((3, 1)), np.ones((3, 1)))])
        >>> stack.with_precision("int16").layers[0].precision
        'int16'
        """
        return self._with_cells(c.with_precision(name) for level in self._cells for c in level)

    def __getstate__(self) -> dict[str, Any]:
        return {"layers": self.layers}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self.layers)!r})"


class Embedded(Model, Generic[Inner]):
    """A layer or stack that takes token ids."""

    __slots__ = ("_model", "_table")
    _model_types: ClassVar[tuple[type[Layer[Any]], type[Stack[Any, Any]]]]

    def __init__(self, model: Inner, table: ArrayLike) -> None:
        if not isinstance(model, self._model_types):
            kinds = " or ".join(map(_with_article, self._model_types))
            raise TypeError(f"model must be {kinds}, not {type(model).__name__}")
        first, *rest = model._levels
        self._model: Inner = model
        self._table = _core.embedding_table(first[0], table)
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


def _with_article(kind: type) -> str:
    return f"{'an' if kind.__name__.startswith('L') else 'a'} {kind.__name__}"
