"""Between tensors and arrays, and whether the kernels can serve a call at all."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from seqkern import _core
from seqkern.torch import _eager

KERNEL_DTYPES = (torch.float32, torch.float64)
PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def as_indices(value: Any, name: str, too_large: type[Exception] = ValueError) -> Tensor:
    """An int64 tensor. An array is copied, since autograd would not see it being refilled."""
    if not isinstance(value, Tensor):
        if not torch.compiler.is_dynamo_compiling():
            return torch.from_numpy(_core.int64_copy(value, name, too_large))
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
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def cast(tensor: Any, dtype: torch.dtype) -> Any:
    """Takes None too, and is quicker than Tensor.to() where there is nothing to do."""
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def loss_dtype(weight: Tensor) -> torch.dtype:
    """Under autocast, PyTorch's losses and softmaxes are at least float32."""
    return arithmetic_dtype(weight) if torch.is_autocast_enabled("cpu") else weight.dtype


def wants_gradients(tensors: Iterable[Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def is_tracing() -> bool:
    """Whether torch.jit.trace is at work. It makes sizes tensors, and warns if they are tested."""
    return torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call,no-any-return]


def is_mapped(tensor: Tensor) -> bool:
    """Whether torch.vmap may hide an axis of it."""
    return (
        is_transformed()
        and torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        and any(
            level.key() == torch._C._functorch.TransformType.Vmap
            for level in torch._C._functorch.get_interpreter_stack()
        )
    )


def is_recording() -> bool:
    """Whether something other than torch.compile must see each operator: a tracer or a mode."""
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.is_exporting()
    return _eager.is_recording()


def is_transformed() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def kernels_can_serve(tensors: Iterable[Tensor | None]) -> bool:
    if is_recording() or is_transformed():
        return False
    for tensor in tensors:
        if tensor is not None and not (
            type(tensor) in PLAIN_TYPES
            and tensor.is_cpu
            and tensor.layout == torch.strided
            and not tensor.is_nested
        ):
            return False
    return True


def as_pytorch_module(module: torch.nn.Module, kind: type[torch.nn.Module]) -> torch.nn.Module:
    """For torch.jit.script: PyTorch's own class, on the same parameters and flags."""
    if not type(module).forward.__module__.startswith("seqkern."):
        return module
    twin = object.__new__(kind)
    twin.__dict__ = module.__dict__
    return twin
