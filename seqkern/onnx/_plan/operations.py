"""Defines what is left of a graph at fixed shapes: a few kinds of operation on ids.

Every number that a frame reads or computes has an id, and id 0 is zero. An operand is an array of
ids (int64) or of stored numbers (float32). Nothing here says where a number lies in memory.
"""

import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from seqkern._adapter_api import Array, Precision

# A product's sum begins at its bias, and so rounds every small term at the bias's size. A deeper
# one adds its bias afterwards.
DEEPEST_WITH_BIAS = 48
# The C library computes these a number at a time, so each is a step of its own.
RARE_FUNCTIONS = frozenset(["power", "remainder", "sin", "cos", "atan"])


def is_ids(operand: Array) -> bool:
    return operand.dtype.kind == "i"


class Instruction(NamedTuple):
    """One of the OPERATIONS in _bind/plans. Its operands broadcast to its chain's result."""

    operation: str
    operands: tuple[Array, ...] = ()


class Reduction(NamedTuple):
    """Combines ids along their first axis. With factors, it sums their products."""

    operation: str
    terms: Array
    factors: Array | None = None


@dataclass(eq=False)
class Input:
    """An array that the caller gives, which lies from `offset` on in a port of the plan."""

    result: Array
    name: str
    port: int
    offset: int

    def reads(self) -> list[Array]:
        return []


@dataclass(eq=False)
class Chain:
    """Elementwise instructions on a running value, which a reduction or else a "load" begins."""

    result: Array
    reduction: Reduction | None
    instructions: list[Instruction]

    @property
    def is_rare(self) -> bool:
        """True if it applies one of the RARE_FUNCTIONS, which always directly follows the load."""
        return any(each.operation in RARE_FUNCTIONS for each in self.instructions[1:2])

    def reads(self) -> list[Array]:
        operands = [operand for each in self.instructions for operand in each.operands]
        operands += [each for each in (self.reduction or ())[1:] if isinstance(each, np.ndarray)]
        return list(filter(is_ids, operands))


@dataclass(eq=False)
class Product:
    """Computes bias + left @ weight.T, where `left` is a matrix of ids."""

    result: Array
    left: Array
    weight: Array
    bias: Array | None
    node: ir.Node
    coarsest: Precision  # the coarsest format that it may run in
    has_blocks: bool = False  # whether zero weights keep some of the model's products apart

    @property
    def multiply_adds(self) -> int:
        return len(self.left) * self.weight.size

    def reads(self) -> list[Array]:
        return [self.left]


@dataclass(eq=False)
class Recurrence:
    """A forward GRU or LSTM on `x` of shape (time, sequences, inputs).

    Its result has the output at each time, and then an LSTM's last cell state.
    """

    result: Array
    x: Array
    first_states: Array  # (states, sequences, hidden)
    cell: Any  # the class
    weights: list[Array | None]
    options: dict[str, Any]
    saturates_nan: bool
    node: ir.Node
    coarsest: Precision
    has_blocks: bool = False  # as for a Product

    @property
    def multiply_adds(self) -> int:
        matrices = sum(each.size for each in self.weights[:2] if each is not None)
        return len(self.x) * len(self.x[0]) * matrices

    def reads(self) -> list[Array]:
        return [self.x, self.first_states]


@dataclass(eq=False)
class Lookup:
    """Rows of a stored table, by computed indices. A table with no columns only checks them."""

    result: Array
    indices: Array
    table: Array
    complaint: str  # the error's message if an index is out of range

    def reads(self) -> list[Array]:
        return [self.indices]


Operation: TypeAlias = Input | Chain | Product | Recurrence | Lookup


def digest_of(*arrays: Array | None) -> bytes:
    """Identify stored arrays by their shapes and numbers."""
    digest = hashlib.sha256(repr([None if a is None else a.shape for a in arrays]).encode())
    for array in arrays:
        if array is not None and array.size:
            digest.update(np.ascontiguousarray(array).data)
    return digest.digest()


def side_by_side(matrices: Any) -> Array:
    """Make a block-diagonal matrix, which multiplies its blocks' inputs side by side."""
    joined = np.zeros(np.sum([each.shape for each in matrices], axis=0), np.float32)
    row = column = 0
    for matrix in matrices:
        joined[row : row + len(matrix), column : column + matrix.shape[1]] = matrix
        row, column = row + len(matrix), column + matrix.shape[1]
    return joined
