"""The layout functions beside a plain copy, and beside NumPy."""

from functools import partial

import numpy as np

import seqkern as sk

from ..timing import Table, duration, race
from ..workloads import lognormal_lengths, normal


def copies(threads: int) -> Table:
    table = Table("Layout: time over that of a plain copy of the result")
    for sequences, columns in ((200, 16), (4000, 16), (40000, 16), (4000, 25), (4000, 64)):
        lengths = lognormal_lengths(sequences, 20, 0.6, 64)
        x, offsets = normal((lengths.sum(), columns)), sk.offsets_from_lengths(lengths)
        padded, time_major = sk.pad(x, offsets), sk.to_time_major(x, offsets).values
        calls = {
            "sequence_reverse": partial(sk.sequence_reverse, x, offsets),
            "to_time_major": partial(sk.to_time_major, x, offsets),
            "from_time_major": partial(sk.from_time_major, time_major, offsets),
            "pad": partial(sk.pad, x, offsets),
            "unpad": partial(sk.unpad, padded, lengths),
        }
        seconds = race({**calls, "copy": x.copy, "padded copy": padded.copy}, rounds=3)
        row = {"case": f"{sequences:,} sequences, {4 * columns}-byte rows"}
        row["copy"] = duration(seconds["copy"])
        for name in calls:
            row[name] = f"{seconds[name] / seconds['padded copy' if name == 'pad' else 'copy']:.2f}"
        table.rows.append(row)
    return table


def numpy_reverse(x: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    mirrors = np.repeat(offsets[:-1] + offsets[1:] - 1, np.diff(offsets))
    mirrors -= np.arange(len(x))
    return x.take(mirrors, axis=0)


def scalar_reverse(threads: int) -> Table:
    table = Table("sequence_reverse of 20,000 sequences of scalars")
    offsets = sk.offsets_from_lengths(lognormal_lengths(20000, 20, 0.6, 128))
    for dtype in ("uint8", "int16", "float32", "int64"):
        x = np.arange(offsets[-1]).astype(dtype)
        calls = {"seqkern": sk.sequence_reverse, "NumPy": numpy_reverse}
        table.add(dtype, race({name: partial(call, x, offsets) for name, call in calls.items()}))
    return table
