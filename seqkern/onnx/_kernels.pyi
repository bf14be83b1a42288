from collections.abc import Sequence
from typing import final

from typing_extensions import disjoint_base

from seqkern._adapter_api import BoundDense, BoundLayer

GAPS: tuple[str, ...]

@disjoint_base
class Kernel: ...

@final
class DenseKernel(Kernel):
    def __new__(
        cls, groups: tuple[BoundDense, ...], inner: Sequence[int], outer: Sequence[int], rank: int
    ) -> DenseKernel: ...

@final
class ConvolutionKernel(Kernel):
    def __new__(
        cls, bound: BoundDense, steps: int, hop: int, padding: tuple[int, int]
    ) -> ConvolutionKernel: ...

@final
class RecurrentKernel(Kernel):
    def __new__(
        cls,
        layers: tuple[BoundLayer, ...],
        inputs: Sequence[bool],
        outputs: Sequence[bool],
        *,
        batch_first: bool = False,
        saturates_nan: bool = False,
        gap: str | None = None,
    ) -> RecurrentKernel: ...
