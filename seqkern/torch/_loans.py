"""Counts the times that a parameter lends its memory to code whose writes PyTorch does not count.

`.data` and DLPack do that, and leave no trace once the borrower is gone. So the first watched
parameter wraps those two members of ``nn.Parameter``. They do what they did, and count. A subclass
would be more local, but ``nn.Parameter(weight)`` refuses one, as does PyTorch 2.7's compiler.
"""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor, nn


class Loans:
    __slots__ = ("__weakref__", "count")

    def __init__(self) -> None:
        self.count = 0


# By id(parameter). Whoever holds a Loans also holds its parameter, so the id is not reused.
_watched: "weakref.WeakValueDictionary[int, Loans]" = weakref.WeakValueDictionary()
_lock = threading.RLock()
_DATA: Any = Tensor.data


def note_loan(parameter: Tensor) -> None:
    loans = None if torch.compiler.is_dynamo_compiling() else _watched.get(id(parameter))
    if loans is not None:
        loans.count += 1


# Each counts after the storage has gained a user, so that one sign or the other always shows.
def _get_data(self: Tensor) -> Any:
    data = _DATA.__get__(self)
    note_loan(self)
    return data


def _set_data(self: Tensor, data: Tensor) -> None:
    _DATA.__set__(self, data)
    note_loan(self)


def _export(self: Tensor, *arguments: Any, **options: Any) -> Any:
    # A capsule of the parameter itself would not show among the storage's users.
    lent = self.data if id(self) in _watched and not self.requires_grad else self
    return Tensor.__dlpack__(lent, *arguments, **options)


def loans_of(parameter: Tensor) -> Loans:
    """Count a parameter's loans for as long as the result lives."""
    with _lock:
        if "data" not in vars(nn.Parameter):
            nn.Parameter.data = property(_get_data, _set_data)  # type: ignore[assignment]
            nn.Parameter.__dlpack__ = _export  # type: ignore[method-assign]
        return _watched.setdefault(id(parameter), Loans())
