"""Between tensors under autograd and NumPy arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from seqkern._types import Array

Gradients = Sequence[Array | Tensor | None]
# Maps the outputs' gradients, and which inputs need one, to the inputs' gradients.
Backward = Callable[[list[Array | None], tuple[bool, ...]], Gradients]
# Maps the inputs, and whether gradients will be wanted, to the outputs.
Kernel = Callable[[list[Any], bool], tuple[Sequence[Array], Backward | None]]


def as_array(value: Any) -> Any:
    """A tensor's memory as an array. Anything else is left for the kernels to check."""
    if not isinstance(value, Tensor):
        return value
    if not value.is_cpu:
        raise ValueError(f"seqkern runs on the CPU only, but got a tensor on {value.device}")
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


def as_tensor(array: Array | Tensor, dtype: torch.dtype) -> Tensor:
    tensor = array if isinstance(array, Tensor) else torch.from_numpy(array)
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def wants_gradients(inputs: Sequence[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)


def differentiable(
    kernel: Kernel, dtype: torch.dtype, *inputs: Tensor | None
) -> tuple[Tensor, ...]:
    """Run a kernel, under autograd if any input needs a gradient."""
    if wants_gradients(inputs):
        return tuple(_Kernel.apply(kernel, dtype, *inputs))  # type: ignore[no-untyped-call]
    outputs, _ = kernel([as_array(tensor) for tensor in inputs], False)
    return tuple([as_tensor(output, dtype) for output in outputs])


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, dtype: torch.dtype, *inputs: Tensor | None) -> Any:
        outputs, ctx.kernel_backward = kernel([as_array(tensor) for tensor in inputs], True)
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return tuple([as_tensor(output, dtype) for output in outputs])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        inputs = ctx.saved_tensors  # raises if one was changed in place
        needed = ctx.needs_input_grad[2:]
        found = ctx.kernel_backward([as_array(grad) for grad in grads], needed)
        # Autograd frees only its own tensors, and users keep losses, with their graphs, for long.
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.kernel_backward = None
        results = [
            as_tensor(gradient, tensor.dtype) if wanted and gradient is not None else None
            for gradient, tensor, wanted in zip(found, inputs, needed, strict=True)
        ]
        if torch.is_grad_enabled():
            results = [r if r is None else _FirstOrder.apply(r, *inputs, *grads) for r in results]  # type: ignore[no-untyped-call]
        return None, None, *results


class _FirstOrder(torch.autograd.Function):
    """Ties a gradient to what it depends on, so that a second derivative fails, not comes out 0."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise NotImplementedError("seqkern's modules have no second derivative")
