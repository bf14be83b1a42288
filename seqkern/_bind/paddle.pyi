from numpy.typing import ArrayLike

from seqkern._types import Array

def search_grnn(x: ArrayLike, offsets: ArrayLike, wi: ArrayLike, wh: ArrayLike) -> Array: ...
def dynamic_gru(
    input: ArrayLike,
    offsets: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    h0: ArrayLike | None,
    is_reverse: bool,
    gate_activation: str | int,
    activation: str | int,
    origin_mode: bool,
) -> Array: ...
def gru_unit(
    input: ArrayLike,
    hidden_prev: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    gate_activation: str | int,
    activation: str | int,
    origin_mode: bool,
) -> tuple[Array, Array, Array]: ...
