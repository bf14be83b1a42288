from collections.abc import Sequence
from typing import Self, final

from typing_extensions import disjoint_base

from seqkern._core import BoundDense, BoundLayer

@disjoint_base
class Kernel: ...

@disjoint_base
class ProductKernel(Kernel):
    @property
    def uses_integers(self) -> bool: ...

@final
class DenseKernel(ProductKernel):
    def __new__(cls, bound: BoundDense, threads: int, *, needs_matrix: bool) -> Self: ...

@final
class ConvolutionKernel(ProductKernel):
    def __new__(
        cls, bound: BoundDense, threads: int, *, steps: int, hop: int, padding: tuple[int, int]
    ) -> Self: ...

@final
class RecurrentKernel(Kernel):
    def __new__(
        cls,
        layers: tuple[BoundLayer, ...],
        inputs: Sequence[bool],
        outputs: Sequence[bool],
        *,
        batch_first: bool,
        threads: int,
    ) -> Self: ...
