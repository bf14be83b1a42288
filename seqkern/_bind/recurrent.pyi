from collections.abc import Sequence
from typing import Any, final

from numpy.typing import ArrayLike

from seqkern._bind.cells import BoundLayer
from seqkern._bind.offsets import Offsets
from seqkern._types import Array, Precision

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
    @property
    def output_size(self) -> int: ...
