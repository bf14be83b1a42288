"""Writes one step of a cell as polynomials, and proves that it is a GRU's or an LSTM's.

Every value is a row for each sequence, written as a sum of products of atoms. That has one form
however a cell is spelled: z * h + (1 - z) * n and n + z * (h - n) are the same polynomial.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from seqkern._adapter_api import Activation, Array, Precision
from seqkern.recurrent import GRU, LSTM

# Exporters store 1/6 in float32, so a coefficient this near to another is the same.
_TOLERANCE = 1e-6
_MOST_TERMS = 64  # a masked LSTM with no activation has 15


class Mismatch(ValueError):
    """The step is no plain cell, for the reason given."""


@dataclass(eq=False)
class Variable:
    """A step's input, a state, or a mask of zeros and ones."""

    is_mask: bool = False


@dataclass(eq=False)
class Vector:
    """A stored row, such as a bias."""

    array: Array


@dataclass(eq=False)
class Projection:
    """The product of a value and a stored matrix."""

    source: "Polynomial"
    matrix: Array  # (in, out)


@dataclass(eq=False)
class Gate:
    """An activation of a value."""

    kind: Activation
    argument: "Polynomial"


Atom = Variable | Vector | Projection | Gate


class Polynomial(dict[frozenset[Atom], float]):
    """The coefficient of each product of atoms. All arithmetic is elementwise."""

    @classmethod
    def of(cls, *atoms: Atom, times: float = 1) -> Self:
        """Make the polynomial of one term. With no atoms, it is the constant `times`."""
        if not math.isfinite(times):
            raise Mismatch("it has a constant that is not finite")
        return cls({frozenset(atoms): times} if times else {})

    def __add__(self, other: "Polynomial") -> "Polynomial":
        total = Polynomial(self)
        for term, factor in other.items():
            if math.isclose(own := total.pop(term, 0), -factor, rel_tol=_TOLERANCE):
                continue
            total[term] = own + factor
        if len(total) > _MOST_TERMS:
            raise Mismatch("its arithmetic is more than a cell's")
        return total

    def __sub__(self, other: "Polynomial") -> "Polynomial":
        return self + other * Polynomial.of(times=-1)

    def __mul__(self, other: "Polynomial") -> "Polynomial":
        total = Polynomial()
        for left, a in self.items():
            for right, b in other.items():
                if not all(isinstance(each, Variable) and each.is_mask for each in left & right):
                    raise Mismatch("it squares a value")
                total += Polynomial.of(*left, *right, times=a * b)
        return total

    def equals(self, other: "Polynomial") -> bool:
        return not self - other

    def split(self, atom: Atom) -> tuple["Polynomial", "Polynomial"]:
        """Give a and b, such that this polynomial is atom * a + b."""
        return (
            Polynomial({term - {atom}: factor for term, factor in self.items() if atom in term}),
            Polynomial({term: factor for term, factor in self.items() if atom not in term}),
        )

    def atoms(self) -> set[Atom]:
        return set().union(*self)

    def as_atom(self) -> Atom | None:
        """Give the atom that this polynomial equals, if there is one."""
        atoms = list(self.atoms())
        return atoms[0] if len(atoms) == 1 and self.equals(Polynomial.of(atoms[0])) else None

    def width(self) -> int:
        """Give the number of columns, or raise a Mismatch unless the atoms agree on it."""
        widths = {_width_of(atom) for atom in self.atoms() if not isinstance(atom, Variable)}
        if len(widths) != 1:
            raise Mismatch("it cuts a value of no known width")
        return widths.pop()

    def columns(self, part: slice) -> "Polynomial":
        """Take a slice of the columns, by slicing every atom."""
        self.width()  # raises unless all its terms are equally wide
        cut = {atom: _columns_of(atom, part) for atom in self.atoms()}
        return Polynomial({frozenset(map(cut.__getitem__, term)): f for term, f in self.items()})


def _width_of(atom: Vector | Projection | Gate) -> int:
    if isinstance(atom, Gate):
        return atom.argument.width()
    return int((atom.array if isinstance(atom, Vector) else atom.matrix).shape[-1])


def _columns_of(atom: Atom, part: slice) -> Atom:
    match atom:
        case Vector(array):
            return Vector(array[part])
        case Projection(source, matrix):
            return Projection(source, matrix[:, part])
        case Gate(kind, argument):
            return Gate(kind, argument.columns(part))
    raise Mismatch("it cuts an input or a state into parts")


def clipped(argument: Polynomial, top: float) -> Polynomial:
    """Write clip(argument, 0, top) with the engine's hard sigmoid, clip(0.2 x + 0.5, 0, 1)."""
    shifted = argument * Polynomial.of(times=5 / top) - Polynomial.of(times=2.5)
    return Polynomial.of(Gate("hard_sigmoid", shifted), times=top)


class _Affine(NamedTuple):
    """One gate's weights on the input and on the state, and its bias."""

    on_x: Array
    on_h: Array
    bias: Array


class _Reader:
    """Reads the arguments of a cell's gates as weights."""

    def __init__(self, x: Variable, h: Variable, hidden: int) -> None:
        self.x, self.h, self.hidden = Polynomial.of(x), Polynomial.of(h), hidden

    def affine(self, argument: Polynomial, state: Polynomial | None = None) -> _Affine:
        """Read an argument as x @ W + state @ U + b. A matrix that it lacks gets no rows."""
        parts: list[Any] = [np.zeros((0, self.hidden)), np.zeros((0, self.hidden))]
        bias = np.zeros(self.hidden)
        for term, factor in argument.items():
            match list(term):
                case []:
                    bias += factor
                case [Vector(array)] if len(array) == self.hidden:
                    bias += factor * array
                case [Projection(source, matrix)] if matrix.shape[1] == self.hidden:
                    sides = [source.equals(each) for each in (self.x, state or self.h)]
                    if not any(sides) or len(parts[side := sides.index(True)]):
                        raise Mismatch("a gate multiplies more than the input and the state")
                    parts[side] = np.float32(factor) * matrix
                case _:
                    raise Mismatch("a gate is not one product of the input and one of the state")
        return _Affine(parts[0], parts[1], bias)

    def arrays(self, blocks: list[_Affine]) -> list[Array]:
        """Join the gates' blocks into weight_ih, weight_hh and bias_ih."""
        inputs = {len(block.on_x) for block in blocks}
        if len(inputs) != 1 or 0 in inputs or {len(b.on_h) for b in blocks} != {self.hidden}:
            raise Mismatch("a gate is not one product of the input and one of the state")
        return [np.concatenate(each, -1).T.astype(np.float32) for each in zip(*blocks, strict=True)]


def _activated(value: Polynomial) -> tuple[Activation, Polynomial]:
    """Split a value into its activation, which may be the identity, and that one's argument."""
    atom = value.as_atom()
    return (atom.kind, atom.argument) if isinstance(atom, Gate) else ("identity", value)


def _gates_in(value: Polynomial) -> Iterator[Gate]:
    return (atom for atom in value.atoms() if isinstance(atom, Gate))


def _one_kind(*gates: Gate) -> Activation:
    """Give the activation that the gates share, or raise a Mismatch."""
    if len({gate.kind for gate in gates}) != 1:
        raise Mismatch("its gates have different activations")
    return gates[0].kind


def as_gru(x: Variable, h: Variable, new_h: Polynomial, precision: Precision) -> GRU:
    """Prove that the new state is a GRU's, and give that GRU."""
    state, one = Polynomial.of(h), Polynomial.of()
    update = next((g for g in _gates_in(new_h) if frozenset([g, h]) in new_h), None)
    if update is None:
        raise Mismatch("no gate mixes its state with a candidate")
    gated, rest = new_h.split(update)
    keeps = new_h[frozenset([update, h])] > 0
    candidate = rest if keeps else gated + state
    kept = Polynomial.of(update) if keeps else one - Polynomial.of(update)
    if not new_h.equals(kept * state + (one - kept) * candidate):
        raise Mismatch("its new state is not a mix of the old one and a candidate")
    activation, argument = _activated(candidate)
    reader = _Reader(x, h, update.argument.width())
    if reset_after := any(_gates_in(argument)):
        reset = next(_gates_in(argument))
        recurrent, direct = map(reader.affine, argument.split(reset))
        if len(recurrent.on_x) or len(direct.on_h):
            raise Mismatch("its reset gate does not multiply just the state's product")
        last, bias_hh = direct._replace(on_h=recurrent.on_h), recurrent.bias
    else:
        sources = [atom.source for atom in argument.atoms() if isinstance(atom, Projection)]
        if not (gates := [gate for source in sources for gate in _gates_in(source)]):
            raise Mismatch("it has no reset gate")
        reset = gates[0]
        last, bias_hh = reader.affine(argument, Polynomial.of(reset, h)), np.zeros(reader.hidden)
    blocks = [reader.affine(reset.argument), reader.affine(update.argument), last]
    weight_ih, weight_hh, bias_ih = reader.arrays(blocks)
    return GRU(
        weight_ih,
        weight_hh,
        bias_ih,
        np.pad(bias_hh, (2 * reader.hidden, 0)).astype(np.float32),
        reset_after=reset_after,
        update_keeps_state=keeps,
        gate_activation=_one_kind(reset, update),
        activation=activation,
        precision=precision,
    )


def as_lstm(
    x: Variable, h: Variable, c: Variable, new: tuple[Polynomial, Polynomial], precision: Precision
) -> LSTM:
    """Prove that the new h and c are an LSTM's, and give that LSTM."""
    new_h, new_c = new
    kept, added = new_c.split(c)
    outputs = [gate for gate in _gates_in(new_h) if not new_h.split(gate)[1]]
    forget = kept.as_atom()
    for output in outputs:
        activation, squashed = _activated(new_h.split(output)[0])
        if isinstance(forget, Gate) and squashed.equals(new_c):
            break
    else:
        raise Mismatch("its two states are not an LSTM's")
    # Where the candidate has the gates' activation too, either of the two may be called the gate.
    for entry in _gates_in(added):
        content, rest = added.split(entry)
        kind, argument = _activated(content)
        if not rest and entry.kind == forget.kind and kind == activation:
            break
    else:
        raise Mismatch("its cell state does not take a gated candidate of its own activation")
    reader = _Reader(x, h, forget.argument.width())
    arguments = entry.argument, forget.argument, argument, output.argument
    return LSTM(
        *reader.arrays(list(map(reader.affine, arguments))),
        gate_activation=_one_kind(entry, forget, output),
        activation=activation,
        precision=precision,
    )
