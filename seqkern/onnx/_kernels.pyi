from collections.abc import Sequence
from typing import Self, final

from typing_extensions import disjoint_base

from seqkern._core import BoundDense, BoundLayer

@disjoint_base
class Kernel: ...

@final
class DenseKernel(Kernel):
    def __new__(cls, bound: BoundDense, *, needs_matrix: bool, threads: int) -> Self: ...
    @property
    def uses_integers(self) -> bool: ...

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
