from typing import Any, final

from seqkern._types import Array, Int64Array

def read_setting(value: object, name: str, stop: float = ..., positive: bool = ...) -> float: ...

@final
class Stepper:
    def __new__(cls, rule: str, params: list[Array], sparse_type: type) -> Stepper: ...
    @property
    def means(self) -> tuple[Array, ...]: ...
    @property
    def squares(self) -> tuple[Array, ...]: ...
    @property
    def steps(self) -> Int64Array: ...
    def step(
        self,
        grads: list[Any],
        max_norm: float,
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        is_decoupled: bool,
    ) -> float: ...
