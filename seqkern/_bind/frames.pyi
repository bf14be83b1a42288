from collections.abc import Iterable
from typing import Any, Self, final

from numpy.typing import ArrayLike

from seqkern._bind.plans import BoundPlan
from seqkern._types import Array

def shapes_of_arrays(feeds: dict[str, Any]) -> frozenset[Any] | None: ...

@final
class FrameTensor: ...

@final
class FrameRunner:
    def __new__(
        cls,
        bound: BoundPlan,
        inputs: dict[str, Array],
        fixed: dict[str, Array],
        outputs: Iterable[tuple[str, Any, tuple[int, ...]]],
        state_size: int,
        complaints: dict[int, str],
    ) -> Self: ...
    def with_defaults(self, feeds: dict[str, Array]) -> FrameRunner: ...
    def fixed_names(self) -> list[str]: ...
    def fits(self, feeds: dict[str, Any]) -> bool: ...
    def run(self, names: Any, feeds: dict[str, Any]) -> list[Array] | None: ...
    def step_streams(
        self, inputs: dict[str, Any], states: Array, streams: ArrayLike
    ) -> dict[str, Array]: ...
