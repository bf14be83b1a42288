"""Counts the times that a storage is lent to code whose writes PyTorch does not count.

`.data` and DLPack do that, and leave no trace once the borrower is gone. So when the first storage
is watched, those two members of ``torch.Tensor`` are wrapped: they do what they did, and count.
A subclass of ``nn.Parameter`` would be more local, but it would miss ``weight[3].data``, and both
``nn.Parameter(weight)`` and PyTorch 2.7's compiler refuse one.
"""

import contextlib
import functools
import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from seqkern.torch._internals import storage_key_of


class Loans:
    __slots__ = ("__weakref__", "count")

    def __init__(self) -> None:
        self.count = 0


# By storage_key_of(). Whoever holds a Loans also holds its storage, so the key is not reused.
_watched: "weakref.WeakValueDictionary[int, Loans]" = weakref.WeakValueDictionary()
_lock = threading.RLock()


def _note_loan(tensor: Tensor) -> bool:
    """Count a loan of a tensor's storage, and say whether that is watched."""
    if not torch.compiler.is_dynamo_compiling():
        with contextlib.suppress(RuntimeError):  # it has no storage
            if loans := _watched.get(storage_key_of(tensor)):
                loans.count += 1
                return True
    return False


class _CountedData(property):
    def __init__(self, data: Any) -> None:
        # Each counts once the storage has its new user, so that one sign or the other always shows.
        def get(tensor: Tensor) -> Any:
            lent = data.__get__(tensor)
            _note_loan(tensor)
            return lent

        def set(tensor: Tensor, value: Tensor) -> None:
            data.__set__(tensor, value)
            _note_loan(tensor)

        super().__init__(get, set)
        # __torch_function__ is given these as the function's name, so they stay PyTorch's own.
        vars(self).update(__get__=data.__get__, __set__=data.__set__)


def _counted_export(export: Any) -> Any:
    @functools.wraps(export)
    def counted(tensor: Tensor, *arguments: Any, **options: Any) -> Any:
        # A capsule of the weight itself would not show among its storage's users.
        is_lent = not tensor.requires_grad and _note_loan(tensor)
        return export(tensor.data if is_lent else tensor, *arguments, **options)

    return counted


@functools.cache
def _wrap_members() -> None:
    Tensor.data = _CountedData(Tensor.data)  # type: ignore[assignment]
    Tensor.__dlpack__ = _counted_export(Tensor.__dlpack__)  # type: ignore[method-assign]


def loans_of(tensor: Tensor) -> Loans:
    """Count the loans of a tensor's storage for as long as the result lives."""
    with _lock:
        _wrap_members()
        return _watched.setdefault(storage_key_of(tensor), Loans())
