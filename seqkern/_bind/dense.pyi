from typing import Any, final

import numpy as np
from numpy.typing import ArrayLike

from seqkern._types import Activation, Array, Precision

@final
class DenseTape:
    def backward(self, grad: ArrayLike) -> tuple[Array, Array, Array | None]: ...

@final
class BoundDense:
    def __new__(
        cls,
        weight: ArrayLike,
        bias: ArrayLike | None,
        activation: str,
        precision: str,
        borrows: bool = False,
    ) -> BoundDense: ...
    @property
    def weights(self) -> tuple[Array, Array | None]: ...
    @property
    def activation(self) -> Activation: ...
    @property
    def precision(self) -> Precision: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    def run(self, x: ArrayLike, out: Array | None) -> Array: ...
    def record(self, x: ArrayLike) -> tuple[Array, DenseTape]: ...

def integers_repay(depth: int, columns: int) -> bool: ...
