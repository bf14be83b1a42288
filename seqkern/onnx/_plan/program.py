"""Collects a plan's steps as they are written, and places their blocks in a stream's memory.

Until all steps are known, an address names a block and a place in it. So blocks can then share
memory by their lifetimes, and nothing in two blocks can pass for neighbours.
"""

import bisect
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from seqkern._adapter_api import Array, Precision, vector_length

BLOCK = 1 << 32  # block k begins at the address k * BLOCK, from k = 1
ZERO = -1  # the address of id 0, which is nowhere in memory
LINE = 16  # float32 numbers in a 64-byte cache line


class Binder(NamedTuple):
    """Prepares a step's weights. Steps with equal keys, as in a loop, can share the result."""

    key: Hashable
    name: str  # as formats() shows it
    weights: int  # how many
    coarsest: Precision  # that they may take
    prepare: Callable[[Precision], Any]


class Step(NamedTuple):
    """One step of the executor, as its kind and a list of integers, its words.

    _engine/frames/steps.pxd and _simd/plan_table.pxd give the words of each kind.
    """

    kind: str
    words: Array
    binder: Binder | None
    cycles: float


def rows_as_bytes(rows: Array) -> list[bytes]:
    rows = np.ascontiguousarray(rows)
    return rows.view(f"V{rows.shape[-1] * rows.itemsize}").ravel().tolist()  # type: ignore[no-any-return]


class Program:
    """Collects steps, the blocks of memory that they name, and stored numbers."""

    def __init__(self) -> None:
        self.vlen: int = vector_length()
        self.steps: list[Step] = []
        self.cycles = 0.0  # a rough cost of one frame
        self._block_sizes = [0]
        self._stored: dict[bytes, int] = {}  # each piece with its address
        self._stored_size = 0
        self._tables: dict[int, tuple[int, Array]] = {}

    def padded(self, count: int) -> int:
        """Round up to whole vectors."""
        return -(-count // self.vlen) * self.vlen

    def new_block(self, size: int) -> int:
        """Reserve room for that many numbers, in whole vectors, and give its address."""
        self._block_sizes.append(self.padded(size))
        return (len(self._block_sizes) - 1) * BLOCK

    def add_step(self, kind: str, *words: Any, cycles: float, binder: Binder | None = None) -> None:
        parts = [np.asarray(part, np.int64).ravel() for part in words]
        self.steps.append(Step(kind, np.concatenate(parts), binder, cycles))
        self.cycles += cycles

    def store(self, piece: bytes) -> int:
        """Add whole vectors to the stored numbers, unless already there, and give their address."""
        if (address := self._stored.get(piece)) is None:
            address = self._stored[piece] = self._stored_size
            self._stored_size += len(piece) // 4
        return address

    def store_vectors(self, vectors: Array) -> Array:
        """Store each vector along the last axis, and get their addresses."""
        return np.reshape(list(map(self.store, rows_as_bytes(vectors))), vectors.shape[:-1])

    def store_table(self, table: Array) -> int:
        """Store a matrix, once for all the steps that read it."""
        if id(table) not in self._tables:
            filler = bytes(4 * (self.padded(table.size) - table.size))
            self._tables[id(table)] = self.store(table.tobytes() + filler), table
        return self._tables[id(table)][0]

    def stored_numbers(self) -> Array:
        return np.frombuffer(b"".join(self._stored), np.float32)

    def place_blocks(self) -> int:
        """Put final addresses in the steps. Returns the numbers in a stream's memory."""
        first: dict[int, int] = {}
        last: dict[int, int] = {}
        for index, step in enumerate(self.steps):
            for block in np.unique(step.words[step.words >= BLOCK] // BLOCK).tolist():
                first.setdefault(block, index)
                last[block] = index
        # A step's results never share memory with its operands, so blocks are freed after it.
        events = [(index, False, block) for block, index in first.items()]
        events += [(index, True, block) for block, index in last.items()]
        starts, gaps, end = np.zeros(len(self._block_sizes), np.int64), _Gaps(), 0
        for _, is_over, block in sorted(events):
            if is_over:
                gaps.free(int(starts[block]), self._block_sizes[block])
            else:
                starts[block] = gaps.take(self._block_sizes[block])
                end = max(end, int(starts[block]) + self._block_sizes[block])
        for step in self.steps:
            blocks = (step.words // BLOCK).clip(0)
            step.words[:] += starts[blocks] - blocks * BLOCK
        # A vector may run on past the last block. An odd number of cache lines keeps the streams
        # of a group from competing for the same sets of the cache.
        return (-(-(end + self.vlen) // LINE) | 1) * LINE


class _Gaps:
    """The free stretches of an unbounded memory. `take` uses the lowest that fits."""

    def __init__(self) -> None:
        self._gaps = [(0, BLOCK)]

    def take(self, size: int) -> int:
        index = next(i for i, (start, stop) in enumerate(self._gaps) if stop - start >= size)
        start, stop = self._gaps[index]
        self._gaps[index : index + 1] = [(start + size, stop)] * (start + size < stop)
        return start

    def free(self, start: int, size: int) -> None:
        low = high = bisect.bisect(self._gaps, (start, start))
        stop = start + size
        if low and self._gaps[low - 1][1] == start:
            low -= 1
            start = self._gaps[low][0]
        if self._gaps[high][0] == stop:
            stop = self._gaps[high][1]
            high += 1
        self._gaps[low:high] = [(start, stop)]
