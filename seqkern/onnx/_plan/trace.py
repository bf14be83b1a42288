"""Holds a graph's values while it is walked, and records the arithmetic on them as operations."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from seqkern._adapter_api import Array, Precision
from seqkern.convert._onnx_graph import MOST_COMPUTED_NUMBERS
from seqkern.onnx._plan.operations import (
    Chain,
    Instruction,
    Lookup,
    Operation,
    Reduction,
    is_ids,
)

FLOAT, BOOL = np.dtype(np.float32), np.dtype(np.bool_)
# A plan holds every number as a float32. Integers of these types are checked to stay below a limit
# at which sums, quotients and comparisons are all still exact.
WIDE_INTEGERS = np.dtype(np.int32), np.dtype(np.int64)
_INTEGER_LIMIT = 2**23
# The instructions that give whole numbers for whole numbers.
_KEEP_WHOLE = {
    *("load", "add", "subtract", "subtract_from", "multiply", "square", "abs"),
    *("maximum", "minimum", "leak", "choose", "round", "floor"),
}
# Having ONNX Runtime evaluate one node takes as long as walking this many.
_NODES_PER_EVALUATION = 10


class Limits(NamedTuple):
    """The most that one walk may take on. They bound its time, and the size of its plan."""

    nodes: int  # counted each time that a loop passes them
    numbers: int  # in the results of all nodes
    multiply_adds: int


class TooLargeError(ValueError):
    """The walk has passed one of its limits."""


class Computed:
    """A tensor that each frame computes, as the ids of its numbers."""

    __slots__ = ("dtype", "ids", "trace")
    __array_ufunc__ = None  # NumPy then leaves `array * computed` to this class

    def __init__(self, trace: "Trace", ids: Any, dtype: np.dtype[Any] = FLOAT) -> None:
        self.trace, self.ids, self.dtype = trace, np.asarray(ids), dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ids.shape

    @property
    def ndim(self) -> int:
        return self.ids.ndim

    @property
    def size(self) -> int:
        return self.ids.size

    def moved(self, ids: Any) -> "Computed":
        """Make a tensor of this type from other ids. It records nothing."""
        return Computed(self.trace, ids, self.dtype)

    def reshape(self, shape: Sequence[int]) -> "Computed":
        return self.moved(self.ids.reshape(shape))

    def transpose(self, order: Sequence[int]) -> "Computed":
        return self.moved(self.ids.transpose(order))

    def __getitem__(self, key: Any) -> "Computed":
        return self.moved(self.ids[key])

    def apply(self, operation: str, *others: Any) -> "Computed":
        """Record one instruction on this tensor. The result keeps its type."""
        return self.trace.compute(operation, self, *others, dtype=self.dtype)

    def __add__(self, other: Any) -> "Computed":
        return self.apply("add", other)

    def __sub__(self, other: Any) -> "Computed":
        return self.apply("subtract", other)

    def __rsub__(self, other: Any) -> "Computed":
        return self.apply("subtract_from", other)

    def __mul__(self, other: Any) -> "Computed":
        return self.apply("square") if other is self else self.apply("multiply", other)

    def __truediv__(self, other: Any) -> "Computed":
        return self.apply("divide", other)

    def __rtruediv__(self, other: Any) -> "Computed":
        return self.apply("divide_into", other)

    def __neg__(self) -> "Computed":
        return self * -1

    def __lt__(self, other: Any) -> "Computed":
        return self.trace.compute("less", self, other, dtype=BOOL)

    def __gt__(self, other: Any) -> "Computed":
        return self.trace.compute("greater", self, other, dtype=BOOL)

    __radd__, __rmul__ = __add__, __mul__


Tensor: TypeAlias = Array | Computed


def operand_of(tensor: Any) -> Array:
    """Give a computed tensor's ids, or a stored one's numbers as float32."""
    if isinstance(tensor, Computed):
        return tensor.ids
    return np.asarray(tensor, np.float32)


class Trace:
    """Records operations in the order that they can run."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.operations: list[Operation] = []
        self.id_count = 1
        self.nodes = self.numbers = self.stored_numbers = self.multiply_adds = 0
        self.weighted_terms = 0  # the multiply-adds that are not in layers
        self._tables: dict[tuple[int, int], tuple[Array, Array]] = {}
        # The node that is being walked, and the coarsest format that its products may take.
        self.node: Any = None
        self.node_name = ""
        self.coarsest: Precision = "full"

    def afford(self, shape: Sequence[int]) -> None:
        """Refuse an array of that shape, before it is made, if it would pass the limit."""
        if self.numbers + math.prod(max(int(size), 1) for size in shape) > self.limits.numbers:
            raise TooLargeError(f"a frame has over {self.limits.numbers:,} numbers")

    def spend(self, shape: Sequence[int]) -> None:
        """Count an array of that shape towards the limit."""
        self.afford(shape)
        self.numbers += math.prod(shape)

    def count_nodes(self, count: int) -> None:
        self.nodes += count
        if self.nodes > self.limits.nodes:
            raise TooLargeError(f"a frame passes over {self.limits.nodes:,} nodes")

    def count_stored(self, count: int) -> None:
        """Count numbers that the walk derives from stored ones."""
        self.stored_numbers += count
        if self.stored_numbers > MOST_COMPUTED_NUMBERS:
            raise TooLargeError(f"its constants have over {MOST_COMPUTED_NUMBERS:,} numbers")

    def count_evaluation(self) -> None:
        """Count one node that ONNX Runtime evaluates towards the limit on nodes."""
        self.count_nodes(_NODES_PER_EVALUATION)

    def count_multiply_adds(self, count: int) -> None:
        self.multiply_adds += count
        if self.multiply_adds > self.limits.multiply_adds:
            raise TooLargeError(f"a frame has over {self.limits.multiply_adds:,} multiply-adds")

    def new_ids(self, shape: Sequence[int]) -> Array:
        self.spend(shape)
        first, self.id_count = self.id_count, self.id_count + math.prod(shape)
        return np.arange(first, self.id_count, dtype=np.int64).reshape(shape)

    def record(self, operation: Operation) -> Array:
        """Add an operation, unless its result is empty, and give its result's ids."""
        if operation.result.size:
            self.operations.append(operation)
        return operation.result

    def ids_of(self, tensor: Tensor) -> Array:
        """Get a tensor's ids. Stored numbers other than zero get theirs by being loaded."""
        if isinstance(tensor, Computed):
            return tensor.ids
        self.spend(tensor.shape)
        bits = operand_of(tensor).view(np.int32)
        if not bits.any():
            return np.zeros(tensor.shape, np.int64)
        self.check_stored(tensor)
        distinct, places = np.unique(bits.ravel(), return_inverse=True)
        ids = self.compute("load", distinct.view(np.float32)).ids
        return np.where(bits == 0, 0, ids[places].reshape(bits.shape))

    def check_stored(self, array: Array) -> None:
        """Refuse stored numbers that float32 might not hold."""
        if array.dtype.kind in "iu":
            if array.size and max(-int(array.min()), int(array.max())) >= _INTEGER_LIMIT:
                raise ValueError(f"it has integers beyond {_INTEGER_LIMIT:,}")
        elif array.dtype not in (FLOAT, BOOL):
            raise ValueError(f"it works in {array.dtype}, not float32")

    def compute(
        self, operation: str, first: Any, *others: Any, dtype: np.dtype[Any] = FLOAT
    ) -> Computed:
        """Apply one instruction to `first`, with NumPy's broadcasting."""
        loaded, *operands = map(operand_of, (first, *others))
        if dtype in WIDE_INTEGERS and (
            operation not in _KEEP_WHOLE
            or any((x != np.floor(x)).any() for x in (loaded, *operands))
        ):
            raise ValueError("it gives integers that would have to be rounded")
        instructions = [Instruction("load", (loaded,))]
        if operation != "load":
            instructions.append(Instruction(operation, tuple(operands)))
        shape = np.broadcast(loaded, *operands).shape
        ids = self.record(Chain(self.new_ids(shape), None, instructions))
        return self.as_type(ids, dtype)

    def reduce(self, operation: str, terms: Computed, factors: Tensor | None = None) -> Computed:
        """Combine terms along their first axis, or sum their products with factors."""
        ids, weights = terms.ids, None
        if factors is not None:
            ids, weights = np.broadcast_arrays(ids, operand_of(factors))
            self.count_multiply_adds(ids.size)
            self.weighted_terms += ids.size
        self.spend(ids.shape)
        if len(ids) == 0:
            nothing = {"add": 0, "multiply": 1, "maximum": -np.inf, "minimum": np.inf}[operation]
            return terms.moved(self.ids_of(np.full(ids.shape[1:], nothing, terms.dtype)))
        if len(ids) == 1:
            first = terms.moved(ids[0])
            return first if weights is None else first * self.as_tensor(weights[0])
        if terms.dtype != FLOAT and operation in ("add", "multiply"):
            # So that no partial sum passes what float32 holds exactly.
            if operation == "multiply":
                raise ValueError("it multiplies many computed integers")
            self.check_range(ids, _INTEGER_LIMIT // len(ids))
        chain = Chain(self.new_ids(ids.shape[1:]), Reduction(operation, ids, weights), [])
        return terms.moved(self.record(chain))

    def as_tensor(self, operand: Array) -> Tensor:
        return Computed(self, operand) if is_ids(operand) else operand

    def as_type(self, ids: Array, dtype: np.dtype[Any]) -> Computed:
        """Give newly computed numbers their type. Integers must be whole, and are range-checked."""
        if dtype in WIDE_INTEGERS:
            self.check_range(ids)
        elif dtype not in (FLOAT, BOOL):
            raise ValueError(f"it computes in {dtype}, not float32")
        return Computed(self, ids, dtype)

    def check_range(self, ids: Array, limit: int = _INTEGER_LIMIT) -> None:
        """Have a frame fail if an integer is beyond a limit, by a lookup in an empty table."""
        complaint = f"an integer at {self.node_name!r} is beyond {limit:,}"
        self.look_up(ids, np.empty((limit, 0), np.float32), complaint)

    def table_of(self, array: Array, axis: int) -> Array:
        """Get a stored array as a matrix with a row for each index of an axis, once for a loop."""
        if (key := (id(array), axis)) not in self._tables:
            self.check_stored(array)
            self.count_stored(array.size)
            rows = np.moveaxis(operand_of(array), axis, 0).reshape(array.shape[axis], -1)
            self._tables[key] = rows, array  # which must keep its id
        return self._tables[key][0]

    def look_up(self, indices: Array, table: Array, complaint: str) -> Array:
        """Take rows of a stored matrix. Even if nothing reads them, their indices are checked."""
        result = self.new_ids((indices.size, table.shape[1]))
        if indices.size:
            self.operations.append(Lookup(result, indices.ravel(), table, complaint))
        return result.reshape(*indices.shape, table.shape[1])
