from collections.abc import Sequence
from typing import Any, final

from numpy.typing import ArrayLike

from seqkern._bind.cells import BoundLayer
from seqkern._bind.ragged import Offsets
from seqkern._types import Array, Precision

@final
class Tape:
    def backward(
        self, grad_y: ArrayLike | None, grad_state: object
    ) -> tuple[Array, Any, list[list[Any]]]: ...

@final
class Network:
    def __new__(
        cls,
        levels: Sequence[Sequence[BoundLayer]],
        stacked: bool,
        batch_first: bool | None = True,
        pair_type: type = ...,
    ) -> Network: ...
    def count_rows(self) -> list[tuple[str, Precision, dict[Precision, int]]]: ...
    def run(
        self, x: ArrayLike, offsets: ArrayLike | Offsets | None, state: object, out: Array | None
    ) -> tuple[Array, Any]: ...
    def final_state(self, x: ArrayLike, offsets: ArrayLike | None, state: object) -> Any: ...
    def step(self, x: ArrayLike, state: object, out: object) -> Any: ...
    def step_streams(self, x: ArrayLike, states: object, streams: ArrayLike) -> Array: ...
    def record(
        self, x: ArrayLike, offsets: ArrayLike | Offsets | None, state: object
    ) -> tuple[Array, Any, Tape]: ...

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
