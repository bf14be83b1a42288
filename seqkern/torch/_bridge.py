"""Checks and casts the tensors that the modules are given."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from seqkern._adapter_api import int64_copy

KERNEL_DTYPES = (torch.float32, torch.float64)


def as_indices(value: Any, name: str, too_large: type[Exception] = ValueError) -> Tensor:
    """Read integers as an int64 tensor.

    An array is copied, since autograd would not notice if the caller refilled it.
    """
    if not isinstance(value, Tensor):
        if not torch.compiler.is_dynamo_compiling():
            return torch.from_numpy(int64_copy(value, name, too_large))
        value = torch.as_tensor(value)
    if value.dtype == torch.int64:
        return value  # type: ignore[no-any-return]
    if value.numel() and (
        value.is_floating_point() or value.is_complex() or value.dtype == torch.bool
    ):
        raise TypeError(f"{name} must hold integers, not {value.dtype}")
    return value.long()  # type: ignore[no-any-return]


def check_real(value: object, name: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.is_complex():
        raise TypeError(f"{name} must hold real numbers, not {value.dtype}")


def check_float(value: Tensor, name: str) -> None:
    check_real(value, name)
    if not value.is_floating_point():
        raise TypeError(f"{name} must hold floats, not {value.dtype}")


def arithmetic_dtype(tensor: Tensor) -> torch.dtype:
    """Choose the type that the kernels compute in: float64 for float64, and otherwise float32."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def cast(tensor: Any, dtype: torch.dtype) -> Any:
    """Cast a tensor, or pass None on. It is quicker than Tensor.to() if there is nothing to do."""
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype=dtype)


def cast_each(tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> tuple[Any, ...]:
    return tuple([cast(tensor, dtypes[i]) for i, tensor in enumerate(tensors)])


def loss_dtype(weight: Tensor) -> torch.dtype:
    """Choose a loss's type: the weight's, but under autocast at least float32, as in PyTorch."""
    return arithmetic_dtype(weight) if torch.is_autocast_enabled("cpu") else weight.dtype


def is_tracing() -> bool:
    """True under torch.jit.trace, which makes sizes tensors, and warns if they are tested."""
    return torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call,no-any-return]


def refuse_scripting(module: torch.nn.Module) -> NoReturn:
    raise TypeError(
        f"torch.jit.script cannot compile seqkern's {type(module).__name__}; torch.jit.trace, "
        "torch.export and torch.compile all take it, and follow the inputs that they are given"
    )
