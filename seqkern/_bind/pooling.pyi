from numpy.typing import ArrayLike

from seqkern._types import Array, Int64Array

def sequence_pool(
    values: ArrayLike,
    offsets: ArrayLike,
    mode: str,
    weights: ArrayLike | None,
    index: ArrayLike | None,
) -> Array: ...
def sequence_pool_grad(
    grad: ArrayLike,
    values: ArrayLike,
    offsets: ArrayLike,
    mode: str,
    weights: ArrayLike | None,
    index: ArrayLike | None,
    sparse: bool,
) -> tuple[Array, Array | None, Int64Array | None]: ...
def sequence_softmax(
    values: ArrayLike, name: str, offsets: ArrayLike, grad: ArrayLike | None, differentiate: bool
) -> Array: ...
