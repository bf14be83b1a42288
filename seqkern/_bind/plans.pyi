from collections.abc import Iterable
from typing import Any, Self, final

from seqkern._bind.cells import BoundLayer
from seqkern._types import Array

STEP_KINDS: dict[str, int]
OPERAND_SOURCES: dict[str, int]
OPERATIONS: dict[str, int]
MEMORY_PORT: int
STRIP_STREAMS: int

def vector_length() -> int: ...
def lane_layout(bound: BoundLayer) -> tuple[int, list[int]]: ...

@final
class BoundPlan:
    def __new__(
        cls,
        steps: Iterable[tuple[int, Array, Any, Array]],
        stored: Array,
        *,
        memory: int,
        port_sizes: Iterable[int],
        inputs: int,
        largest_group: int,
        nanoseconds: float,
    ) -> Self: ...
