from typing import final

from numpy.typing import ArrayLike

from seqkern._types import Array, Int64Array

@final
class TagScores:
    def __new__(
        cls,
        emissions: ArrayLike,
        offsets: ArrayLike,
        transitions: ArrayLike,
        start: ArrayLike | None,
        end: ArrayLike | None,
        keep: bool = False,
    ) -> TagScores: ...
    def with_labels(self, tags: ArrayLike) -> TagScores: ...
    def decode(self) -> tuple[Int64Array, Array]: ...
    def marginals(self) -> Array: ...
    def loss(self) -> Array: ...
    def gradients(
        self, grad: ArrayLike | None
    ) -> tuple[Array, Array, Array | None, Array | None]: ...
