"""Type names shared by the public modules."""

from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Int64Array: TypeAlias = NDArray[np.int64]
Activation: TypeAlias = Literal["identity", "sigmoid", "tanh", "relu", "hard_sigmoid"]
Precision: TypeAlias = Literal["full", "int16", "int8"]
