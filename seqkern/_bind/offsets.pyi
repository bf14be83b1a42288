from typing import final

from numpy.typing import ArrayLike

from seqkern._types import Int64Array

def offsets_from_lengths(lengths: ArrayLike) -> Int64Array: ...

@final
class Offsets: ...

def time_major_offsets(batch_sizes: ArrayLike) -> Offsets: ...
