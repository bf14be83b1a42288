from collections.abc import Iterable
from typing import Any, Self, final

from numpy.typing import ArrayLike

from seqkern._bind.plans import BoundPlan
from seqkern._types import Array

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
    def fits(self, feeds: dict[str, Any]) -> bool: ...
    def run(self, names: Any, feeds: dict[str, Any]) -> list[Array] | None: ...
    def step_streams(
        self, inputs: dict[str, Any], states: Array, streams: ArrayLike
    ) -> dict[str, Array]: ...
