"""Says in which formats a model's products have run."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from seqkern import _core
from seqkern._types import Precision

# For each product, the share of its rows that each format has taken.
Formats: TypeAlias = dict[str, dict[Precision, float]]
# A product's name, the format that its rows try first, and how many each format has taken.
Count: TypeAlias = tuple[str, Precision, dict[Precision, int]]


def shares_of(counts: Iterable[Count]) -> Formats:
    """Add up the counts of each name, and turn them into shares.

    A product that has counted no rows gives its first format a share of 1.
    """
    firsts: dict[str, Precision] = {}
    rows: dict[str, Counter[Precision]] = {}
    for name, first, taken in counts:
        firsts.setdefault(name, first)
        rows.setdefault(name, Counter()).update(taken)
    return {
        name: {each: n / taken.total() for each, n in taken.items() if n} or {firsts[name]: 1.0}
        for name, taken in rows.items()
    }


def counts_of(name: str, engine: _core.BoundDense | _core.Network) -> Iterator[Count]:
    """Yield the counts of a dense layer, or of a network under PyTorch's names for its weights."""
    if isinstance(engine, _core.BoundDense):
        yield name, *engine.count_rows()
        return
    for weight, first, taken in engine.count_rows():
        yield f"{name}.{weight}" if name else weight, first, taken
