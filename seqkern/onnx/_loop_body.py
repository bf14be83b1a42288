"""Follows one round of a Loop or Scan, with symbols in place of numbers."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from seqkern.convert._onnx_constants import Constants, before_identities, carried_values
from seqkern.convert._onnx_graph import attributes_of, input_of, operator_of, subgraphs_of
from seqkern.onnx._algebra import Gate, Mismatch, Polynomial, Projection, Variable, Vector, clipped
from seqkern.onnx._editing import rank_of, size_of
from seqkern.onnx._products import ACTIVATIONS

_ARITHMETIC = {"Add": operator.add, "Sum": operator.add, "Sub": operator.sub, "Mul": operator.mul}
_WIDE_TYPES = ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64
_WHOLE_AXIS = 2**31 - 1  # or more, as the end of a slice


class Outer(NamedTuple):
    """A value that is the same in every round."""

    value: ir.Value


class Counter(NamedTuple):
    """The number of the round, counted from 0, plus `offset`."""

    offset: int


class Condition(NamedTuple):
    """A loop's condition, which is true while each counter is less than its bound."""

    bounds: tuple[tuple[Counter, ir.Value], ...] = ()


class Steps(NamedTuple):
    """An outer value, of which each round takes one step."""

    value: ir.Value
    axis: int


class _Joined(NamedTuple):
    """Values concatenated along their columns, which only a product can read."""

    parts: list[Polynomial]
    widths: list[int | None]


class _Capped(NamedTuple):
    """min(argument, top): half of a hard sigmoid, whose lower bound is still to come."""

    argument: Polynomial
    top: float


class Round:
    """Gives each value of a loop's body a symbol.

    Looking up a value that has none raises a Mismatch with the reason.
    """

    def __init__(self, loop: ir.Node, constants: Constants) -> None:
        (self.body,) = subgraphs_of(loop)
        self.constants = constants
        self.sequences: dict[Variable, Steps] = {}
        self.states: dict[Variable, int] = {}  # each with its place among the carried values
        self._symbols: dict[ir.Value, Any] = {}
        self._steps: dict[Steps, Variable] = {}
        carried = carried_values(loop)
        for place, (first, inner, after, _) in enumerate(carried):
            if constants.origin(inner) is not inner:
                continue
            if inner.dtype == ir.DataType.FLOAT:
                self.states[state := Variable()] = place
                self._symbols[inner] = Polynomial.of(state)
            elif (
                loop.op_type == "Loop"  # a Scan's rounds are those of inputs that may go unread
                and self._counts(inner, after)
                and (start := self._integer(first)) is not None
            ):
                self._symbols[inner] = Counter(start)
        if loop.op_type == "Loop":
            self._symbols |= {self.body.inputs[0]: Counter(0), self.body.inputs[1]: Condition()}
        else:
            axes = attributes_of(loop).get("scan_input_axes") or [0] * len(loop.inputs)
            scanned = loop.inputs[len(carried) :], self.body.inputs[len(carried) :], axes
            for value, inner, axis in zip(*scanned, strict=False):
                self._follow([inner], functools.partial(self._step_of, value, axis))
        for node in self.body:
            if not all(map(constants.is_fixed, node.outputs)):
                self._follow(node.outputs, functools.partial(self._run, node))

    def _follow(self, outputs: Any, compute: Callable[[], Any]) -> None:
        """Give the outputs the symbols that `compute` returns, or else the Mismatch it raises."""
        try:
            results = compute()
        except Mismatch as reason:  # it matters only if something reads them
            results = [reason] * len(outputs)
        self._symbols.update(
            zip(outputs, results if type(results) is list else [results], strict=False)
        )

    def __getitem__(self, value: ir.Value | None) -> Any:
        if isinstance(symbol := self._symbols.get(value), Mismatch):  # type: ignore[arg-type]
            raise symbol
        if symbol is not None:
            return symbol
        origin = value and self.constants.origin(value)
        if origin is None or (origin.graph is self.body and not self.constants.is_fixed(origin)):
            raise Mismatch("it carries a value that is no state and no counter")
        return Outer(origin)

    def rows(self, value: ir.Value | None) -> Polynomial:
        """Get a value as a polynomial, which has a row for each sequence."""
        if isinstance(symbol := self[value], Polynomial):
            return symbol
        if isinstance(symbol, Outer) and (rank_of(symbol.value) or 0) <= 2:
            if (number := self.constants.uniform_value(symbol.value)) is not None:
                return Polynomial.of(times=number)
            array = self.constants.find(symbol.value)
            if array is not None and array.ndim <= 2 and array.size == array.shape[-1]:
                return Polynomial.of(Vector(array.ravel()))
        raise Mismatch("it adds or multiplies by something that is neither stored nor a step")

    def _integer(self, value: ir.Value | None) -> int | None:
        """Give a stored integer scalar, or None for any other value."""
        array = self.constants.find(value)
        return (
            int(array)
            if array is not None and array.shape == () and array.dtype.kind == "i"
            else None
        )

    def _counts(self, inner: ir.Value, after: ir.Value) -> bool:
        """True if a carried value gains 1 in each round."""
        node = before_identities(after).producer()
        is_sum = node is not None and operator_of(node) == "Add" and node.inputs[0] is inner
        return is_sum and self._integer(node.inputs[1]) == 1  # type: ignore[union-attr]

    def _number(self, value: ir.Value | None) -> float:
        if (array := self.constants.find(value)) is None or array.size != 1:
            raise Mismatch("it clips or divides by something that is not one stored number")
        return float(array.item())

    def _step_of(self, value: Any, axis: int) -> Polynomial:
        """Give the variable for one round's step of an outer value, along that axis."""
        is_mask = value.dtype == ir.DataType.BOOL
        if rank_of(value) != 3 or axis % 3 == 2 or (is_mask and size_of(value, 2) != 1):
            raise Mismatch("its steps are not known to be (sequences, features)")
        if not is_mask and value.dtype != ir.DataType.FLOAT:
            raise Mismatch("its steps are not float32")
        variable = self._steps.setdefault(sequence := Steps(value, axis % 3), Variable(is_mask))
        self.sequences[variable] = sequence
        return Polynomial.of(variable)

    def _run(self, node: ir.Node) -> Any:
        """Compute the symbol of a node's output, or a list for several, or raise a Mismatch."""
        name, attributes, inputs = operator_of(node), attributes_of(node), node.inputs
        if name in ("ConstantOfShape", "Expand") and self._is_uniform(node):
            return Polynomial.of(times=self.constants.uniform_value(node.outputs[0]) or 0)
        first = self[input_of(node, 0)]
        if name == "Identity" or (name == "Dropout" and len(inputs) < 3):
            return first
        if (counted := self._run_on_counters(node, first)) is not None:
            return counted
        if name == "Gather" and isinstance(first, Outer) and self[inputs[1]] == Counter(0):
            return self._step_of(first.value, attributes.get("axis", 0))
        if name in ("MatMul", "Gemm"):
            return self._multiply(node, first)
        if name in ("Split", "Slice"):
            return self._cut(node, self.rows(inputs[0]))
        if name == "Concat" and attributes.get("axis") in (1, -1):
            return _Joined(list(map(self.rows, inputs)), [v and size_of(v, -1) for v in inputs])  # type: ignore[misc]
        if name in ("Clip", "Min", "Max") or (name == "Relu" and isinstance(first, _Capped)):
            return self._clip(node, first)
        x, one = self.rows(inputs[0]), Polynomial.of()
        if name in _ARITHMETIC:
            return functools.reduce(_ARITHMETIC[name], map(self.rows, inputs))
        if name in ACTIVATIONS:
            return Polynomial.of(Gate(ACTIVATIONS[name], x))
        if name == "HardSigmoid":
            slope, middle = attributes.get("alpha", 0.2), attributes.get("beta", 0.5)
            return clipped(x * Polynomial.of(times=slope) + Polynomial.of(times=middle), 1)
        if name == "Neg" or (name == "Div" and self._number(inputs[1])):
            return x * Polynomial.of(times=-1 if name == "Neg" else 1 / self._number(inputs[1]))
        if name == "Not":
            return one - x
        if name == "Cast" and attributes.get("to") == ir.DataType.FLOAT:
            return x
        if name == "Where":
            return x * self.rows(inputs[1]) + (one - x) * self.rows(inputs[2])
        raise Mismatch(f"it has a {node.op_type} node")

    def _is_uniform(self, node: ir.Node) -> bool:
        """True if a node gives a float32 matrix of one number, as a dropout that is off does."""
        is_float = node.outputs[0].dtype == ir.DataType.FLOAT and rank_of(node.outputs[0]) == 2
        return is_float and self.constants.uniform_value(node.outputs[0]) is not None

    def _run_on_counters(self, node: ir.Node, first: Any) -> Any:
        """Follow a node that counts rounds, tests a count or casts a bound; else give None."""
        name = operator_of(node)
        if name == "Cast" and (to := attributes_of(node).get("to")) in _WIDE_TYPES:
            is_whole = isinstance(first, Outer) and first.value.dtype in _WIDE_TYPES[1:]
            if isinstance(first, Counter) or is_whole:
                return first
            return first if isinstance(first, Outer) and first.value.dtype == to else None
        if name not in ("Add", "Less", "And") or len(node.inputs) != 2:
            return None
        if name == "Add" and isinstance(first, Counter):
            step = self._integer(node.inputs[1])
            return None if step is None else Counter(first.offset + step)
        second = self[node.inputs[1]]
        if name == "Less" and isinstance(first, Counter) and isinstance(second, Outer):
            return Condition(((first, second.value),))
        if name == "And" and isinstance(first, Condition) and isinstance(second, Condition):
            return Condition(first.bounds + second.bounds)
        return None

    def _multiply(self, node: ir.Node, first: Any) -> Polynomial:
        """Follow a MatMul or a Gemm. A product of two joined values becomes a sum of two."""
        attributes, matrix = attributes_of(node), self.constants.find(input_of(node, 1))
        if (
            matrix is None
            or matrix.ndim != 2
            or matrix.dtype != np.float32
            or attributes.get("transA")
        ):
            raise Mismatch("it multiplies by something other than a stored float32 matrix")
        matrix = matrix.T if attributes.get("transB") else matrix
        parts = first.parts if isinstance(first, _Joined) else [self.rows(node.inputs[0])]
        cuts = []
        if isinstance(first, _Joined):
            widths = first.widths
            if len(parts) != 2 or widths == [None, None]:
                raise Mismatch("it joins values of no known widths")
            cuts = [widths[0] or len(matrix) - widths[1]]  # type: ignore[operator]
        total, alpha = Polynomial(), attributes.get("alpha", 1)
        for part, rows in zip(parts, np.split(matrix, cuts), strict=True):
            total += Polynomial.of(Projection(part, rows), times=alpha)
        if added := input_of(node, 2):
            total += self.rows(added) * Polynomial.of(times=attributes.get("beta", 1))
        return total

    def _settings(self, node: ir.Node, *names: str) -> list[Any]:
        """Read lists that older opsets give as attributes, and newer ones as inputs."""
        found = []
        for position, name in enumerate(names, 1):
            if (value := input_of(node, position)) and not self.constants.is_fixed(value):
                raise Mismatch(f"its {node.op_type} node's {name} are not stored")
            array = self.constants.find(value)
            found.append(attributes_of(node).get(name) if array is None else array.tolist())
        return found

    def _cut(self, node: ir.Node, x: Polynomial) -> Any:
        """Follow a Split or a Slice, which may cut only columns."""
        if node.op_type == "Split":
            (sizes,), count = self._settings(node, "split"), len(node.outputs)
            ends = np.cumsum([0, *(sizes or [x.width() // count] * count)])
            if attributes_of(node).get("axis", 0) not in (1, -1) or ends[-1] != x.width():
                raise Mismatch("it splits a value other than into columns")
            return [x.columns(slice(*ends[i : i + 2])) for i in range(count)]
        starts, ends, axes, steps = self._settings(node, "starts", "ends", "axes", "steps")
        axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
        for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
            if axis in (1, -1) and step == 1:
                x = x.columns(slice(start, end))
            elif (start, step) != (0, 1) or end < _WHOLE_AXIS:
                raise Mismatch("it slices a value other than into columns")
        return x

    def _clip(self, node: ir.Node, first: Any) -> Any:
        """Follow a node that bounds a value, as a ReLU or a hard sigmoid.

        A hard sigmoid is one Clip, or a Min and a Max in either order.
        """
        low, top = -np.inf, np.inf
        if node.op_type == "Clip":
            given = [
                (input_of(node, i), attributes_of(node).get(n)) for i, n in ((1, "min"), (2, "max"))
            ]
            low, top = (
                self._number(value) if value else default if attribute is None else attribute
                for (value, attribute), default in zip(given, (low, top), strict=True)
            )
        elif node.op_type == "Relu":
            low = 0
        elif len(node.inputs) == 2:
            bound = self._number(node.inputs[1])
            low, top = (bound, top) if node.op_type == "Max" else (low, bound)
        else:
            raise Mismatch(f"its {node.op_type} node does not have two inputs")
        if isinstance(first, _Capped):
            x, top = first.argument, min(top, first.top)
        else:
            x = self.rows(node.inputs[0])
            if isinstance(gate := x.as_atom(), Gate) and gate.kind == "relu" and low <= 0:
                x, low = gate.argument, 0
        if low == 0 and top > 0:
            return clipped(x, top) if top < np.inf else Polynomial.of(Gate("relu", x))
        if low == -np.inf and 0 < top < np.inf:
            return _Capped(x, top)
        raise Mismatch("it clips a value other than as a hard sigmoid does")
