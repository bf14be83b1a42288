"""Counts the times that a storage is lent to code whose writes PyTorch does not count.

Writes through `.data`, NumPy, DLPack and fused optimisers leave a tensor's version as it was. Each
such access is a *loan*. When the first storage is watched, three members of ``torch.Tensor`` are
wrapped to count loans, and a hook counts the steps of fused optimisers.

A subclass of ``nn.Parameter`` would be more local, but it would miss ``weight[3].data``, and both
``nn.Parameter(weight)`` and PyTorch 2.7's compiler refuse one.
"""

import functools
import threading
import weakref
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from seqkern.torch._internals import storage_key_of


class Loans:
    """Counts one storage's loans.

    `repaid` is what `count` was when the storage was last seen with no other user. While `count` is
    ahead of it, any other user may be a borrower.
    """

    __slots__ = ("__weakref__", "count", "repaid")

    def __init__(self) -> None:
        self.count, self.repaid = 1, 0  # nothing is known of the users so far


# By storage_key_of(). Whoever holds a Loans also holds its storage, so the key is not reused.
_watched: "weakref.WeakValueDictionary[int, Loans]" = weakref.WeakValueDictionary()
_lock = threading.RLock()


def _note_loan(tensor: Tensor) -> bool:
    """Count a loan of a tensor's storage. Return whether that storage is watched.

    Call it once the storage has its new user. Otherwise a check in between could see no other user,
    and take the loan as repaid.
    """
    if is_dynamo_compiling():
        return False
    try:
        loans = _watched[storage_key_of(tensor)]
    except (KeyError, RuntimeError):  # it may have no storage
        return False
    loans.count += 1
    return True


class _Counted:
    """Replaces a member of Tensor with a descriptor that counts loans.

    Read from the class, it still gives the original, by which __torch_function__ knows the member.
    """

    def __init__(self, name: str) -> None:
        self._original = getattr(Tensor, name)
        setattr(Tensor, name, self)


class _CountedData(_Counted):
    def __get__(self, tensor: Tensor | None, kind: type | None = None) -> Any:
        data = self._original.__get__(tensor, kind)
        if tensor is not None:
            _note_loan(tensor)
        return data

    def __set__(self, tensor: Tensor, value: Tensor) -> None:
        self._original.__set__(tensor, value)
        _note_loan(tensor)


class _CountedExport(_Counted):
    def __get__(self, tensor: Tensor | None, kind: type | None = None) -> Any:
        if tensor is None or not _note_loan(tensor):
            return self._original.__get__(tensor, kind)
        # A capsule of the weight itself would not show among its storage's users.
        return self._original.__get__(tensor.data.requires_grad_(tensor.requires_grad), kind)


def _note_fused_step(optimizer: Optimizer, *_: object) -> None:
    for group in optimizer.param_groups:
        if group.get("fused"):
            for weight in group["params"]:
                _note_loan(weight)


@functools.cache
def _begin_counting() -> None:
    """Wrap Tensor's members and hook the optimisers, once for the process."""
    _CountedData("data"), _CountedExport("numpy"), _CountedExport("__dlpack__")
    register_optimizer_step_post_hook(_note_fused_step)


def loans_of(tensor: Tensor) -> Loans:
    """Count the loans of a tensor's storage for as long as the result lives."""
    with _lock:
        _begin_counting()
        return _watched.setdefault(storage_key_of(tensor), Loans())
