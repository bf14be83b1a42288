"""Copies between the caller's arrays and a stream's memory, and knows where each id lies."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from seqkern._adapter_api import MEMORY_PORT, Array
from seqkern.onnx._plan.gathers import UNUSED, cut_into_vectors, gather_missing
from seqkern.onnx._plan.operations import Input
from seqkern.onnx._plan.program import LINE, ZERO, Program, Step

_NOT_LOADED = -3  # in place of an address; below ZERO and UNUSED
# A smaller input is loaded whole. Of a larger one, such as a cache of past frames, steps often read
# a small part.
_LOADED_WHOLE = 1024
_CYCLES_PER_RUN = 6  # a rough cost of starting to copy one
# A cache line of the state is prefetched within this share of the time until a step needs it. The
# rest is left for it to arrive.
_LEAD = 0.85
_CYCLES_PER_BURST = 400  # see _time_to_prefetch


class Output(NamedTuple):
    """Ids that go to a port, from `offset` on."""

    ids: Array
    port: int
    offset: int


def _runs_of(breaks: Array) -> tuple[Array, Array]:
    """Give the starts and lengths of the runs that begin where `breaks` is true."""
    starts = np.flatnonzero(breaks)
    return starts, np.diff(starts, append=len(breaks))


def _copy(program: Program, ports: tuple[int, int], *runs: Array) -> None:
    """Add a step that copies runs, given as their sources, their targets and their lengths."""
    if count := len(runs[0]):
        cycles = _CYCLES_PER_RUN * count + 2 * runs[2].sum() / program.vlen
        program.add_step("copy", ports, count, np.stack(runs, 1), cycles=cycles)


class Addresses:
    """Where each id lies. An input's numbers are loaded just before a step first reads them."""

    def __init__(self, program: Program, inputs: Sequence[Input], id_count: int) -> None:
        self._program, self._inputs = program, [each for each in inputs if each.result.size]
        self._addresses = np.full(id_count, _NOT_LOADED)
        self._addresses[0] = ZERO

    def set(self, ids: Array, addresses: Array) -> None:
        self._addresses[ids] = addresses

    def of(self, ids: Array) -> Array:
        """Give the addresses of ids. First add steps to load any that are still in an input."""
        addresses = self._addresses[ids]
        if addresses.min() > _NOT_LOADED:
            return np.asarray(addresses)
        needed = np.unique(ids[addresses == _NOT_LOADED])
        for given in self._inputs:
            first = given.result.item(0)
            low, high = np.searchsorted(needed, [first, first + given.result.size])
            if low < high:
                whole = given.result.size <= _LOADED_WHOLE
                self._load(given, given.result.ravel() if whole else needed[low:high])
        return np.asarray(self._addresses[ids])

    def _load(self, given: Input, ids: Array) -> None:
        """Load sorted ids, and any short gaps between them. Each run begins a vector."""
        program = self._program
        starts, counts = _runs_of(np.r_[True, np.diff(ids) > program.vlen])
        firsts, lengths = ids[starts], ids[starts + counts - 1] - ids[starts] + 1
        room = -(-lengths // program.vlen) * program.vlen
        targets = program.new_block(int(room.sum())) + np.cumsum(room) - room
        sources = firsts - given.result.item(0) + given.offset
        _copy(program, (given.port, MEMORY_PORT), sources, targets, lengths)
        places = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        loaded = np.repeat(firsts, lengths) + places
        is_new = self._addresses[loaded] == _NOT_LOADED
        self._addresses[loaded[is_new]] = (np.repeat(targets, lengths) + places)[is_new]


class _Move(NamedTuple):
    """A run of numbers that is copied from port to port, bypassing the stream's memory."""

    source_port: int
    source: int
    target_port: int
    target: int
    length: int


def write_outputs(
    program: Program,
    addresses: Addresses,
    inputs: Sequence[Input],
    outputs: Sequence[Output],
    port_sizes: Sequence[int],
) -> None:
    """Add the last steps, which write the outputs and the next states.

    No port is written before them, since a state is updated in place.
    """
    outputs = [each for each in outputs if each.ids.size]
    moves = _in_safe_order(
        [m for each in outputs for m in _moves_to(each, inputs, program.vlen)], port_sizes
    )
    moved = [np.zeros(size, bool) for size in port_sizes]
    for move in moves:
        moved[move.target_port][move.target : move.target + move.length] = True
    stores = []
    for output in outputs:
        left = np.flatnonzero(~moved[output.port][output.offset : output.offset + output.ids.size])
        if len(left):
            stores.append((output.port, _staged_runs(program, addresses, output, left)))
    for ports in dict.fromkeys((move.source_port, move.target_port) for move in moves):
        own = np.array([m for m in moves if (m.source_port, m.target_port) == ports])
        own = own[(ports[0] != ports[1]) | (own[:, 1] != own[:, 3])]
        _copy(program, ports, own[:, 1], own[:, 3], own[:, 4])
    for port, runs in stores:
        _copy(program, (MEMORY_PORT, port), *runs)


def _moves_to(output: Output, inputs: Sequence[Input], vlen: int) -> list[_Move]:
    """Find the long runs of an output that are an input's, such as a cache that only shifts."""
    ids, moves = output.ids.ravel(), []
    for given in inputs:
        if given.result.size >= vlen:
            places = ids - given.result.item(0)
            is_own = (places >= 0) & (places < given.result.size)
            starts, lengths = _runs_of(np.r_[True, (np.diff(ids) != 1) | np.diff(is_own)])
            long = is_own[starts] & (lengths >= vlen)
            moves += [
                _Move(
                    given.port,
                    given.offset + places[start],
                    output.port,
                    output.offset + start,
                    length,
                )
                for start, length in zip(starts[long].tolist(), lengths[long].tolist(), strict=True)
            ]
    return moves


def _in_safe_order(moves: list[_Move], port_sizes: Sequence[int]) -> list[_Move]:
    """Order moves so that none reads what another wrote, and leave out any that still would.

    Moves out of the state come first, then those within it, and last those into it.
    """
    state = len(port_sizes) - 1

    def turn(move: _Move) -> tuple[int, ...]:
        is_upward = move.target > move.source
        stage = 0 if move.target_port != state else 1 if move.source_port == state else 2
        return stage, is_upward, -move.target if is_upward else move.target

    written, safe = np.zeros(port_sizes[state], bool), []
    for move in sorted(moves, key=turn):
        if move.source_port != state or not written[move.source : move.source + move.length].any():
            safe.append(move)
            if move.target_port == state and (move.source_port, move.source) != (
                state,
                move.target,
            ):
                written[move.target : move.target + move.length] = True
    return safe


def _staged_runs(
    program: Program, addresses: Addresses, output: Output, left: Array
) -> list[Array]:
    """Bring an output's numbers at the positions `left` into runs in memory, in its order.

    Returns the runs' sources, targets and lengths.
    """
    breaks = np.r_[True, np.diff(left) != 1]
    # Vectors that begin with each row are alike, so that a transposition can make them.
    if (row := [1, *(size for size in output.ids.shape if size > 1)][-1]) >= program.vlen:
        breaks |= left % row == 0
    dealt = cut_into_vectors(breaks, program.vlen)
    own = addresses.of(output.ids.ravel()[left])
    sources = gather_missing(program, np.where(dealt == UNUSED, UNUSED, own[dealt.clip(0)]))
    targets, lengths = output.offset + left[dealt[:, 0]], (dealt != UNUSED).sum(1)
    follows = (np.diff(sources) == lengths[:-1]) & (np.diff(targets) == lengths[:-1])
    starts = np.flatnonzero(np.r_[True, ~follows])
    return [sources[starts], targets[starts], np.add.reduceat(lengths, starts)]


def _time_to_prefetch(step: Step) -> float:
    """Give the cycles of a step that count as time for prefetching.

    Most steps prefetch in one burst, which must be short however long they then run.
    """
    if step.kind == "copy":
        return 0
    return step.cycles if step.kind == "recurrence" else min(step.cycles, _CYCLES_PER_BURST)


def spread_prefetches(program: Program, port_sizes: Sequence[int]) -> list[Array]:
    """List the state's cache lines for each step to prefetch, in the order copies need them."""
    state, needed_by = len(port_sizes) - 1, np.full(-(-port_sizes[-1] // LINE), len(program.steps))
    for index, step in reversed(list(enumerate(program.steps))):
        for side in (side for side in (0, 1) if step.kind == "copy" and step.words[side] == state):
            for start, length in step.words[3:].reshape(-1, 3)[:, [side, 2]].tolist():
                needed_by[start // LINE : (start + length) // LINE + 2] = index
    lines = np.argsort(needed_by, kind="stable")[: np.count_nonzero(needed_by < len(program.steps))]
    elapsed = np.cumsum([_time_to_prefetch(step) for step in program.steps])
    # The pace is even, but quicker at first if the first copies come early.
    deadlines = _LEAD * elapsed[needed_by[lines]]
    counts = np.arange(1, len(lines) + 1)
    times = counts * np.minimum.accumulate((deadlines / counts)[::-1])[::-1]
    prefetched_by = np.searchsorted(elapsed, times)
    in_time = prefetched_by < needed_by[lines]
    ends = np.searchsorted(prefetched_by[in_time], np.arange(len(program.steps)), "right")
    return np.split(LINE * lines[in_time], ends)[:-1]
