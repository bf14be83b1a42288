"""The layout functions beside NumPy."""

from functools import partial
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa

import seqkern as sk

from ..layout import numpy_reverse
from .draws import Draw, Rng, draw_array, draw_dtype, draw_offsets, spread


def layouts(rng: Rng, _: int) -> Draw:
    width = spread(rng, 1024)
    batch, offsets = draw_offsets(rng, 2e6 / width, 3000)
    form, x = draw_array(rng, (offsets[-1], width), draw_dtype(rng))
    lengths, parts = np.diff(offsets), sk.split(x, offsets)
    tokens = [part.tolist() for part in sk.split(rng.integers(0, 10**4, len(x)), offsets)]
    column = pa.LargeListArray.from_arrays(
        offsets, pa.FixedSizeListArray.from_arrays(x.ravel(), width)
    )

    def places() -> np.ndarray:
        """Each row's place in the time-major layout."""
        ranks = np.argsort(np.argsort(-lengths, kind="stable"))
        steps = np.arange(len(x)) - np.repeat(offsets[:-1], lengths)
        return np.append(0, np.bincount(steps).cumsum())[steps] + np.repeat(ranks, lengths)

    def to_time_major() -> np.ndarray:
        result = np.empty(x.shape, x.dtype)
        result[places()] = x
        return result

    def from_arrow() -> tuple[np.ndarray, np.ndarray]:
        bounds = column.offsets.to_numpy()
        return column.flatten().flatten().to_numpy().reshape(-1, width), bounds - bounds[0]

    def used() -> np.ndarray:
        return np.arange(lengths.max()) < lengths[:, None]

    def pad() -> np.ndarray:
        padded = np.zeros((len(lengths), lengths.max(), width), x.dtype)
        padded[used()] = x
        return padded

    calls = {
        "concat": [
            partial(sk.concat, parts),
            lambda: (np.concatenate(parts), np.cumsum([0, *map(len, parts)])),
        ],
        "concat, lists of ids": [
            partial(sk.concat, tokens),
            lambda: (
                np.fromiter(chain.from_iterable(tokens), np.int64),
                np.cumsum([0, *map(len, tokens)]),
            ),
        ],
        "split": [
            partial(sk.split, x, offsets),
            lambda: [x[start:stop] for start, stop in pairwise(offsets.tolist())],
        ],
        "offsets_from_lengths": [
            partial(sk.offsets_from_lengths, lengths),
            lambda: np.concatenate(([0], lengths.cumsum())),
        ],
        "from_arrow": [partial(sk.from_arrow, column), from_arrow],
        "sequence_reverse": [partial(f, x, offsets) for f in (sk.sequence_reverse, numpy_reverse)],
        "to_time_major": [partial(sk.to_time_major, x, offsets), to_time_major],
        "from_time_major": [partial(sk.from_time_major, x, offsets), lambda: x.take(places(), 0)],
    }
    if len(lengths) * lengths.max() * width < 2e7:
        padded = pad()
        calls["pad"] = [partial(sk.pad, x, offsets), pad]
        calls["unpad"] = [partial(sk.unpad, padded, lengths), lambda: padded[used()]]
        holes = rng.random(padded.shape[:2]) < 0.8
        mask = (used(), used()[:, ::-1].astype(np.int64), holes)[rng.integers(3)]
        calls["unpad, a mask"] = [
            partial(sk.unpad, padded, mask=mask),
            lambda: (padded[mask.astype(bool, copy=False)], np.append(0, mask.sum(1).cumsum())),
        ]
    return f"{width} columns, {batch}, {form}", calls
