"""Writes a chain as an elementwise step, in the layout that needs the least work.

A layout deals the chain's results out to vectors: it says which element of which vector has each.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from seqkern._adapter_api import OPERAND_SOURCES, OPERATIONS, Array
from seqkern.onnx._plan.gathers import (
    UNUSED,
    are_single_numbers,
    cut_into_vectors,
    cycles_to_gather,
    gather_missing,
)
from seqkern.onnx._plan.operations import RARE_FUNCTIONS, Chain, Reduction, is_ids
from seqkern.onnx._plan.ports import Addresses
from seqkern.onnx._plan.program import ZERO, Program

# Rough cycles for a vector. Any other instruction takes one.
_CYCLES = {
    **dict.fromkeys(["divide", "divide_into", "sqrt", "vector_sum", "vector_maximum"], 5),
    **dict.fromkeys(["sigmoid", "tanh", "exp", "log", "erf", "softplus"], 10),
    **dict.fromkeys(RARE_FUNCTIONS, 200),
}
_CYCLES_PER_STEP = 30  # a rough cost of starting one
# For each reduction, the instruction that combines the elements of one vector.
_ACROSS_A_VECTOR = {"add": "vector_sum", "maximum": "vector_maximum"}
# A layout that reads everything in place is taken at once if its vectors are this full.
_FULL_ENOUGH = 0.7
# How many operands' orders in memory are tried as the result's. Each try adds to planning time.
_FOLLOWED_OPERANDS = 2


class _Layout(NamedTuple):
    """Which of a chain's results each vector computes, and the vectors that it then reads.

    Those are addresses or stored numbers, of shape (terms or 1, vectors, elements).
    """

    dealt: Array  # positions in the result, or UNUSED
    reduced: list[Array]  # the terms, and any factors
    operands: list[Array]
    last_reduction: list[str]  # the instruction that combines a vector's elements, if any
    cycles: float
    is_good: bool  # it needs no gather and its vectors are full enough, so the search can stop


def _in_vectors(numbers: Array, dealt: Array) -> Array:
    """Arrange the last axis as `dealt` says. Unused stored elements repeat their vector's first."""
    if is_ids(numbers):
        return np.where(dealt == UNUSED, UNUSED, numbers[:, dealt.clip(0)])
    if numbers.size == 1:
        return np.broadcast_to(numbers, (1, 1, dealt.shape[1]))
    return numbers[:, np.where(dealt == UNUSED, dealt[:, :1], dealt)]


class _LayoutSearch:
    """Tries the layouts that one chain could have."""

    def __init__(self, chain: Chain, addresses: Addresses, vlen: int) -> None:
        self.chain, self.vlen, self.size = chain, vlen, chain.result.size

        def flat(operand: Array, count: int | None = None) -> Array:
            if not is_ids(operand) and operand.size == 1:
                return operand.reshape(1, 1)
            numbers = addresses.of(operand) if is_ids(operand) else operand
            shape = chain.result.shape if count is None else (count, *chain.result.shape)
            return np.broadcast_to(numbers, shape).reshape(-1, self.size)

        _, terms, factors = chain.reduction or (None, None, None)
        self.reduced = [flat(each, len(each)) for each in (terms, factors) if each is not None]
        self.operands = [flat(x) for each in chain.instructions for x in each.operands]
        self.work = 1 + sum(_CYCLES.get(each.operation, 1) for each in chain.instructions)

    def best(self) -> _Layout:
        """Give the first layout that is good, or else the cheapest."""
        tried: list[_Layout] = []
        for layout in self._layouts():
            if layout.is_good:
                return layout
            tried.append(layout)
        return min(tried, key=lambda layout: layout.cycles)

    def _layouts(self) -> Iterator[_Layout]:
        """Yield each distinct layout, with its cost."""
        reduction, seen = self.chain.reduction, set()
        terms = len(reduction.terms) if reduction else 0
        if reduction and reduction.operation in _ACROSS_A_VECTOR and 4 * terms >= self.vlen:
            yield self._one_result_a_vector(reduction)
        for dealt in self._dealings():
            if (key := dealt.tobytes()) not in seen:
                seen.add(key)
                reduced = [_in_vectors(each, dealt) for each in self.reduced]
                yield self._costed(dealt, reduced, [])

    def _dealings(self) -> Iterator[Array]:
        """Yield ways to deal the results out to vectors.

        They follow an operand's order in memory, with its gaps or without, then the result's own
        order, and then each long enough axis.
        """
        terms = [each[i] for each in self.reduced[:1] for i in (len(each) // 2, -1)]
        computed = [*terms, *(each[0] for each in self.operands if is_ids(each))]
        followed, positions = 0, np.arange(self.size)
        for addresses in computed:
            order = np.argsort(addresses, kind="stable")
            gaps = np.diff(addresses[order], prepend=ZERO - 2)
            if followed < _FOLLOWED_OPERANDS and gaps.min() > 0:  # it is not broadcast
                followed += 1
                if 2 * np.count_nonzero(gaps > 1) <= self.size + 1:
                    yield self._dealt(order, gaps > 1)
                yield self._dealt(order, positions == 0)
        yield self._dealt(positions, positions == 0)
        shape = self.chain.result.shape
        for axis, size in enumerate(shape):
            if self.vlen <= 4 * size and 1 < size < self.size:
                order = np.moveaxis(positions.reshape(shape), axis, -1).ravel()
                yield self._dealt(order, positions % size == 0)

    def _dealt(self, order: Array, breaks: Array) -> Array:
        """Deal results out to vectors in that order, with a new one wherever `breaks` is true."""
        dealt = cut_into_vectors(breaks, self.vlen)
        return np.where(dealt == UNUSED, UNUSED, order[dealt.clip(0)])

    def _one_result_a_vector(self, reduction: Reduction) -> _Layout:
        """Lay each result's terms along vectors, in the order of their addresses."""
        order, reduced = np.argsort(self.reduced[0], axis=0, kind="stable"), []
        for each in self.reduced:
            ordered = np.take_along_axis(each, order, 0)
            filler = ordered[-1] if reduction.operation == "maximum" else ZERO * is_ids(each)
            whole = np.empty((-(-len(order) // self.vlen) * self.vlen, self.size), each.dtype)
            whole[: len(order)], whole[len(order) :] = ordered, filler
            reduced.append(whole.reshape(-1, self.vlen, self.size).swapaxes(1, 2))
        dealt = np.full((self.size, self.vlen), UNUSED)
        dealt[:, 0] = np.arange(self.size)
        return self._costed(dealt, reduced, [_ACROSS_A_VECTOR[reduction.operation]])

    def _costed(self, dealt: Array, reduced: list[Array], last_reduction: list[str]) -> _Layout:
        """Complete a layout with its operands' vectors, and estimate its cycles."""
        operands = [_in_vectors(each, dealt) for each in self.operands]
        gathering = sum(cycles_to_gather(each) for each in reduced + operands if is_ids(each))
        work = self.work + sum(map(len, reduced)) + sum(map(_CYCLES.__getitem__, last_reduction))
        if last_reduction:
            is_full = self.size == 1
        else:
            is_full = len(dealt) == 1 or self.size >= _FULL_ENOUGH * dealt.size
        cycles = gathering + work * len(dealt)
        return _Layout(dealt, reduced, operands, last_reduction, cycles, is_full and not gathering)


def write_chain(program: Program, addresses: Addresses, chain: Chain) -> None:
    """Add a chain's step, after any that gather its operands."""
    layout = _LayoutSearch(chain, addresses, program.vlen).best()
    count, terms = len(layout.dealt), len(layout.reduced)
    sources, tables = _locate(program, layout.reduced + layout.operands, count)
    instructions = []
    if reduction := chain.reduction:
        rest = "multiply_add" if terms == 2 else reduction.operation
        instructions = [_encoded("load", sources[0])]
        instructions += [_encoded("multiply", sources[1])] if terms == 2 else []
        instructions += [_encoded(rest, *sources[:terms])] * (len(tables[0]) - 1)
        instructions += map(_encoded, layout.last_reduction)
        tables[:terms] = [np.stack(tables[:terms], 1)]  # a term, then its factor
    upcoming = iter(sources[terms:])
    for operation, operands in chain.instructions:
        instructions.append(_encoded(operation, *(next(upcoming) for _ in operands)))
    instructions.append(_encoded("store", "vector"))
    block = program.new_block(layout.dealt.size)
    used = layout.dealt != UNUSED
    addresses.set(chain.result.ravel()[layout.dealt[used]], block + np.flatnonzero(used))
    program.add_step(
        "rare_function" if chain.is_rare else "elementwise",
        (len(instructions), count),
        instructions,
        *tables,
        block + program.vlen * np.arange(count),
        cycles=_CYCLES_PER_STEP
        + count
        * (len(instructions) + sum(_CYCLES.get(i.operation, 0) for i in chain.instructions)),
    )


def _encoded(operation: str, first: str = "vector", second: str = "vector") -> tuple[int, ...]:
    """Give an instruction's three words: its operation, and the sources of two operands."""
    sources = OPERAND_SOURCES
    return OPERATIONS[operation], sources[first], sources[second]


def _locate(program: Program, operands: list[Array], count: int) -> tuple[list[str], list[Array]]:
    """Get each operand's source and addresses. One gather serves all that need it."""
    sources = [
        "stored" if not is_ids(each) else "number" if are_single_numbers(each) else "vector"
        for each in operands
    ]
    wanted = [each for each, source in zip(operands, sources, strict=True) if source == "vector"]
    found = gather_missing(program, np.concatenate(wanted)) if wanted else np.empty(0)
    tables = []
    for each, source in zip(operands, sources, strict=True):
        if source == "vector":
            table, found = found[: len(each)], found[len(each) :]
        else:
            table = program.store_vectors(each) if source == "stored" else each[..., 0]
        tables.append(np.broadcast_to(table, (len(each), count)))
    return sources, tables
