from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

is_lazy_zero: Callable[[Tensor], bool]

def as_array(tensor: Tensor | None) -> Any: ...
def as_arrays(tensors: Iterable[Tensor | None]) -> list[Any]: ...
