from collections.abc import Sequence

from numpy.typing import ArrayLike

from seqkern._bind.offsets import Offsets
from seqkern._bind.recurrent import Network
from seqkern._types import Array

def prepare_borrowed(
    cell: str, directions: int, weights: Sequence[Array | None], precision: str
) -> Network: ...
def run_borrowed(
    cell: str,
    directions: int,
    weights: Sequence[Array | None],
    x: ArrayLike,
    offsets: ArrayLike | Offsets | None,
    states: Sequence[ArrayLike | None],
    out: Sequence[Array],
    save: bool,
) -> Array | None: ...
def backward_borrowed(
    cell: str,
    directions: int,
    weights: Sequence[Array | None],
    x: ArrayLike,
    offsets: ArrayLike | Offsets | None,
    states: Sequence[ArrayLike | None],
    saved: ArrayLike,
    grad_y: ArrayLike | None,
    grad_states: Sequence[ArrayLike | None],
    for_x: bool,
) -> tuple[Array | None, tuple[Array | None, ...], list[Array | None]]: ...
