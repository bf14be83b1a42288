from typing import Any, final

from numpy.typing import ArrayLike

from seqkern._bind.offsets import Offsets
from seqkern._bind.recurrent import Network
from seqkern._types import Array

@final
class Tape:
    def backward(
        self, grad_y: ArrayLike | None, grad_state: object
    ) -> tuple[Array, Any, list[list[Any]]]: ...

def record(
    network: Network, x: ArrayLike, offsets: ArrayLike | Offsets | None, state: object
) -> tuple[Array, Any, Tape]: ...
