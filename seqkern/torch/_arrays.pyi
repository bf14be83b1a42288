from collections.abc import Iterable
from typing import Any

from torch import Tensor

def as_array(tensor: Tensor | None) -> Any: ...
def as_arrays(tensors: Iterable[Tensor | None]) -> list[Any]: ...
