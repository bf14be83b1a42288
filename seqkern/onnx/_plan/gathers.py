"""Brings numbers from anywhere in memory into vectors.

The vectors that are wanted are given as their numbers' addresses, along the last axis. A vector
that is not full ends in UNUSED, and what it then holds there reaches no result.
"""

import numpy as np

from seqkern._adapter_api import Array
from seqkern.onnx._plan.program import ZERO, Program, rows_as_bytes

UNUSED = -2
# Rough costs in cycles: of a step, of a gathered vector and each of its picks, and of each vector
# of a transposed square.
_PER_STEP, _PER_VECTOR, _PER_PICK, _PER_TRANSPOSED_VECTOR = 30, 2, 1.5, 4


def cut_into_vectors(breaks: Array, vlen: int) -> Array:
    """Deal positions out to vectors in order, with a new one wherever `breaks` is true."""
    positions = np.arange(len(breaks))
    places = (positions - np.maximum.accumulate(np.where(breaks, positions, 0))) % vlen
    vectors = np.cumsum(places == 0) - 1
    dealt = np.full((vectors[-1] + 1, vlen), UNUSED)
    dealt[vectors, places] = positions
    return dealt


def are_in_place(wanted: Array) -> Array:
    """Mark the vectors whose numbers already lie in order in memory, and so need no gather."""
    first = wanted[..., :1]
    follows = (wanted - first == np.arange(wanted.shape[-1])) | (wanted == UNUSED)
    return follows.all(-1) & (first[..., 0] >= 0)  # type: ignore[no-any-return]


def are_single_numbers(wanted: Array) -> bool:
    """True if every vector repeats one number in memory."""
    first = wanted[..., :1]
    return bool(((wanted == first) | (wanted == UNUSED)).all() and first.min() >= 0)


def _picked_vectors(wanted: Array) -> tuple[Array, Array]:
    """Sort the aligned vectors that hold each row's numbers, and mark where each first appears."""
    holders = np.sort(wanted // wanted.shape[1])
    is_first = holders >= 0
    is_first[:, 1:] &= holders[:, 1:] != holders[:, :-1]
    return holders, is_first


def _distinct(wanted: Array) -> tuple[Array, Array]:
    """Give the distinct rows in order of appearance, and each row's place among them."""
    seen: dict[bytes, int] = {}
    places = np.array([seen.setdefault(row, len(seen)) for row in rows_as_bytes(wanted)])
    return np.frombuffer(b"".join(seen), np.int64).reshape(len(seen), -1), places


def cycles_to_gather(wanted: Array) -> float:
    """Estimate the cycles of gather_missing, or 0 if the executor can repeat single numbers."""
    missing = wanted[~are_in_place(wanted)]
    if not len(missing) or are_single_numbers(wanted):
        return 0
    # A vector of many picks is likely to be part of a transposition.
    picks = _picked_vectors(_distinct(missing)[0])[1].sum(1).clip(max=4)
    return float(_PER_STEP + (_PER_VECTOR + _PER_PICK * picks).sum())


def gather_missing(program: Program, wanted: Array) -> Array:
    """Gather the vectors that are not in place, and give every wanted vector's address."""
    addresses, missing = wanted[..., 0].copy(), ~are_in_place(wanted)
    if missing.any():
        rows, places = _distinct(wanted[missing])
        targets = program.new_block(rows.size) + program.vlen * np.arange(len(rows))
        gather(program, rows, targets)
        addresses[missing] = targets[places]
    return addresses


def gather_rows(program: Program, addresses: Array, targets: Array) -> None:
    """Copy each row of a matrix to its target, which has room for whole vectors."""
    rows, width = addresses.shape
    wanted = np.full((rows, program.padded(width)), UNUSED)
    wanted[:, :width] = addresses
    starts = targets[:, None] + np.arange(0, width, program.vlen)
    gather(program, wanted.reshape(-1, program.vlen), starts.ravel())


def gather(program: Program, wanted: Array, targets: Array) -> None:
    """Add the steps that write each wanted vector at its target."""
    vlen, (holders, is_first) = program.vlen, _picked_vectors(wanted)
    counts = is_first.sum(1)
    left = np.flatnonzero(~_transpose(program, wanted, targets, counts))
    if not len(left):
        return
    left = left[np.argsort(counts[left], kind="stable")]  # the executor's loop is then predictable
    rows, columns = np.nonzero(is_first[left])
    sources, own = holders[left[rows], columns], wanted[left[rows]]
    patterns = np.where(own // vlen == sources[:, None], vlen + own % vlen, np.arange(vlen))
    picks = np.stack([sources * vlen, program.store_vectors(patterns.astype(np.int32))], 1)
    cycles = _PER_STEP + _PER_VECTOR * len(left) + _PER_PICK * len(picks)
    program.add_step("gather", len(left), targets[left], counts[left], picks, cycles=cycles)


def _transpose(program: Program, wanted: Array, targets: Array, picks: Array) -> Array:
    """Make the vectors that a transposition gives sooner than picks, and mark them.

    Those are runs of vectors in which each takes the numbers that follow those of the one before.
    """
    vlen, done = program.vlen, np.zeros(len(wanted), bool)
    costs = _PER_VECTOR + _PER_PICK * picks
    chosen = np.flatnonzero((picks > 2) & (wanted != ZERO).all(1))
    if costs[chosen].sum() <= _PER_TRANSPOSED_VECTOR * vlen:
        return done
    rows = np.where(wanted[chosen] == UNUSED, wanted[chosen, :1], wanted[chosen])
    shapes = _distinct(rows - rows[:, :1])[1]
    order = np.lexsort((rows[:, 0], shapes))
    breaks = np.r_[True, (np.diff(shapes[order]) != 0) | (np.diff(rows[order, 0]) != 1)]
    squares = cut_into_vectors(breaks, vlen)
    members = chosen[order][squares.clip(0)]
    repays = np.where(squares == UNUSED, 0, costs[members]).sum(1) > _PER_TRANSPOSED_VECTOR * vlen
    if repays.any():
        squares, members = squares[repays], members[repays]
        columns = np.where(squares == UNUSED, program.new_block(vlen), targets[members])
        words = np.hstack([rows[order[squares[:, 0]]], columns])
        cycles = _PER_STEP + _PER_TRANSPOSED_VECTOR * squares.size
        program.add_step("transpose", len(words), words, cycles=cycles)
        done[members[squares != UNUSED]] = True
    return done
