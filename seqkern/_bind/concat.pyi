from collections.abc import Iterable

from numpy.typing import ArrayLike

from seqkern._types import Array, Int64Array

def concat(sequences: Iterable[ArrayLike], name: str = "sequences") -> tuple[Array, Int64Array]: ...
