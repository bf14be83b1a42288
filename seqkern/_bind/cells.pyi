from typing import Any, final

import numpy as np
from numpy.typing import ArrayLike

from seqkern._types import Array

@final
class BoundLayer:
    @property
    def weights(self) -> tuple[Any, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def hidden_size(self) -> int: ...
    def options(self) -> dict[str, Any]: ...

def make_gru(
    weights: list[ArrayLike | None],
    *,
    reset_after: bool,
    update_keeps_state: bool,
    gate_activation: str,
    activation: str,
    preactivation_clip: float | None,
    reverse: bool,
    precision: str,
) -> BoundLayer: ...
def make_lstm(
    weights: list[ArrayLike | None],
    *,
    gate_activation: str,
    activation: str,
    preactivation_clip: float | None,
    reverse: bool,
    precision: str,
) -> BoundLayer: ...
def saved_size(cell: str, layers: int, hidden: int, projection: int, rows: int) -> int: ...
def embedding_table(bound: BoundLayer, table: ArrayLike) -> Array: ...
def embedded_layer(bound: BoundLayer, table: Array, first_format: str) -> BoundLayer: ...
