from collections.abc import Iterable, Sequence
from typing import Any, final

from numpy.typing import ArrayLike

from seqkern._types import Array, Int64Array

TARGET: str
TARGETS: tuple[str, ...]
ACTIVATIONS: tuple[str, ...]

def spin_fma(rounds: int) -> float: ...
def offsets_from_lengths(lengths: ArrayLike) -> Int64Array: ...
def concat(sequences: Iterable[ArrayLike]) -> tuple[Array, Int64Array]: ...
def split(values: ArrayLike, offsets: ArrayLike) -> list[Array]: ...
def sequence_reverse(x: ArrayLike, offsets: ArrayLike, out: Array | None) -> Array: ...
def pad(values: ArrayLike, offsets: ArrayLike, fill: ArrayLike) -> Array: ...
def unpad(padded: ArrayLike, lengths: ArrayLike) -> tuple[Array, Int64Array]: ...
def transpose_batch(
    values: ArrayLike, name: str, offsets: ArrayLike, to_time_major: bool
) -> tuple[Array, Int64Array, Int64Array]: ...

@final
class Cell:
    @property
    def weights(self) -> tuple[Array, Array, Array | None, Array | None]: ...
    def options(self) -> dict[str, Any]: ...

def make_cell(
    weight_ih: ArrayLike,
    weight_hh: ArrayLike,
    bias_ih: ArrayLike | None,
    bias_hh: ArrayLike | None,
    *,
    reset_after: bool,
    update_keeps_state: bool,
    gate_activation: str,
    activation: str,
    preactivation_clip: float | None,
    reverse: bool,
    precision: str,
) -> Cell: ...
def embedding_table(cell: Cell, table: ArrayLike) -> Array: ...
def embed_cell(cell: Cell, table: Array) -> Cell: ...

@final
class Network:
    def __new__(cls, levels: Sequence[Sequence[Cell]], stacked: bool) -> Network: ...
    def run(
        self, x: ArrayLike, offsets: ArrayLike | None, h0: ArrayLike | None, out: Array | None
    ) -> tuple[Array, Array]: ...
    def final_state(
        self, x: ArrayLike, offsets: ArrayLike | None, h0: ArrayLike | None
    ) -> Array: ...
    def step(self, x: ArrayLike, h: ArrayLike, out: Array | None) -> Array: ...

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
