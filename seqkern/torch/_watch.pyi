from typing import final

from torch import Tensor

@final
class Watch:
    def __new__(cls, weight: Tensor) -> Watch: ...
