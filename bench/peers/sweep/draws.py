"""Random sizes, batches and arrays."""

import numpy as np

import seqkern as sk

from ...timing import Call
from ...workloads import normal

Rng = np.random.Generator
# What was drawn, and for each function seqkern's call and then the peers'.
Draw = tuple[str, dict[str, list[Call]]]


def spread(rng: Rng, high: float) -> int:
    """From 1 to `high`, with each order of magnitude equally likely."""
    return int(np.exp(rng.uniform(0, np.log(max(1, high) + 1))))


def draw_dtype(rng: Rng) -> str:
    return str(rng.choice(["float32", "float64"]))


def draw_offsets(rng: Rng, most_rows: float, longest: int) -> tuple[str, np.ndarray]:
    batch = spread(rng, min(10**5, most_rows))
    mean = spread(rng, min(longest, most_rows / batch))
    kind = rng.choice(["equal", "uneven", "one long"])
    lengths = np.full(batch, mean) if kind == "equal" else rng.integers(1, mean + 1, batch)
    if kind == "one long":
        lengths[0] = max(1, min(longest, most_rows))
    return f"{batch} sequences, {lengths.sum()} rows ({kind})", sk.offsets_from_lengths(lengths)


def draw_array(rng: Rng, shape: tuple[int, ...], dtype: str) -> tuple[str, np.ndarray]:
    x, form = normal(shape, dtype), rng.choice(["", "", ", strided", ", subnormal"])
    if form == ", subnormal":
        x *= np.finfo(dtype).tiny / 8
    return dtype + form, np.repeat(x, 2, axis=-1)[..., ::2] if form == ", strided" else x


def draw_indices(rng: Rng, size: int, shape: int | tuple[int, ...]) -> np.ndarray:
    return rng.integers(0, size, shape).astype(rng.choice(["int32", "int64"]))
