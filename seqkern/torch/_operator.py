"""Makes a kernel a PyTorch operator.

It then runs under autograd or in a compiled graph, or gives way to PyTorch's own operators.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from seqkern.indexing import SparseRows
from seqkern.torch._arrays import as_arrays
from seqkern.torch._internals import (
    is_batched_gradient,
    is_profiling,
    is_transformed,
    outside_graphs,
)
from seqkern.torch._route import ON_KERNELS, PYTORCH, RECORDED, TRAINING, Route, choose_route

Inputs = Sequence[Any]  # tensors, and None for those left out
Value = TypeVar("Value")

_keys = itertools.count()
_tokens: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


class Handle(Generic[Value]):
    """Lets a Python object pass through a compiled graph, as a tensor that holds its number."""

    def __init__(self, value: Value) -> None:
        key = next(_keys)
        with torch.inference_mode(False):
            self.token: Any = torch.from_numpy(np.array(key))
        # A graph may keep the token for its backward pass when the handle is gone.
        self.value, vars(self.token)["value"] = value, value
        _tokens[key] = self.token


class Operator:
    """One call of the kernels. Making an instance registers it as ``torch.ops.seqkern.<name>``.

    `inputs` are all the tensors, already in the kernel's types, and `options` are the rest.
    """

    name: ClassVar[str]
    option_schema: ClassVar[str] = ""  # such as ", int k"; a Handle is declared as a Tensor
    saves: ClassVar[int] = 0  # how many outputs `run` adds for the backward pass, if asked to
    reads_results: ClassVar[bool] = False  # whether `gradients` gets the results as `saved`

    def run(self, inputs: Inputs, save: bool, *options: Any) -> list[Tensor]:
        """Run the kernel. With `save`, append the `saves` outputs that `gradients` needs."""
        raise NotImplementedError

    def empty_outputs(self, inputs: Inputs, save: bool, *options: Any) -> list[Tensor]:
        """Allocate uninitialised outputs, with the shapes and types that `run` returns."""
        raise NotImplementedError

    def gradients(
        self, arrays: Inputs, saved: Inputs, grads: Inputs, needed: Sequence[bool], *options: Any
    ) -> Sequence[Any]:
        """Compute an array or SparseRows for each input that needs a gradient.

        `arrays` are the inputs. They, `saved` and `grads` all come as NumPy arrays.
        """
        raise NotImplementedError

    def in_pytorch(self, inputs: Inputs, *options: Any) -> list[Tensor]:
        """Compute the same results with PyTorch's own operators."""
        raise NotImplementedError

    def can_be_recorded(self, inputs: Inputs) -> bool:
        """True if a trace of `in_pytorch` would be right for other values of the inputs."""
        return True

    def __init__(self) -> None:
        name, options = f"seqkern::{self.name}", self.option_schema
        # Autograd overlooks a list of optional tensors, so `given` says which inputs are there.
        torch.library.define(
            name, f"(Tensor[] tensors, int[] given, bool save{options}) -> Tensor[]"
        )
        torch.library.define(
            f"{name}_backward",
            f"(Tensor?[] inputs, Tensor[] saved, Tensor?[] grads, bool[] needed{options})"
            " -> Tensor[]",
        )
        torch.library.impl(name, "cpu", self._registered_run)
        torch.library.impl(f"{name}_backward", "cpu", self._registered_gradients)
        torch.library.register_fake(name, self._registered_empty_outputs)
        torch.library.register_fake(f"{name}_backward", _empty_gradients)
        torch.library.register_autograd(
            name, self._registered_backward, setup_context=self._registered_setup
        )
        self.registered = getattr(torch.ops.seqkern, self.name).default
        self.registered_gradients = getattr(torch.ops.seqkern, f"{self.name}_backward").default

    def __call__(self, inputs: Inputs, *options: Any) -> Sequence[Tensor]:
        return self.call_by(choose_route(inputs), inputs, *options)

    def call_sparse(self, inputs: Inputs, sparse: bool, *options: Any) -> Sequence[Tensor]:
        """Call an operator whose first option asks for sparse gradients."""
        route = choose_route(inputs)
        sparse = bool(sparse) and route in (TRAINING, PYTORCH) and torch.is_grad_enabled()
        if sparse and torch.compiler.is_dynamo_compiling():
            # A compiled graph cannot return them, so the call stays outside it.
            return _outside_graphs(self, inputs, sparse, *options)  # type: ignore[no-any-return]
        return self.call_by(route, inputs, sparse, *options)

    def call_by(self, route: Route, inputs: Inputs, *options: Any) -> Sequence[Tensor]:
        """Make the call by a route that the caller already has from choose_route()."""
        if route not in ON_KERNELS:
            on_cpu = all(tensor is None or tensor.is_cpu for tensor in inputs)
            if route == RECORDED and on_cpu and not self.can_be_recorded(inputs):
                # The record may be trained later, whatever the grad mode is now.
                return self._through_dispatcher(inputs, True, options)
            return self._without_kernels(inputs, _values(options))
        if torch.compiler.is_dynamo_compiling():
            return self._through_dispatcher(inputs, route == TRAINING, options)
        # The dispatcher would cost more than a small call takes.
        if route == TRAINING:
            return _Direct.apply(self, _values(options), *inputs)  # type: ignore[no-untyped-call,no-any-return]
        return _profiled(self.name, self.run, inputs, False, *_values(options))  # type: ignore[no-any-return]

    def _without_kernels(self, inputs: Inputs, options: Sequence[Any]) -> list[Tensor]:
        """Run `in_pytorch` with the CPU's autocast off, so that it keeps the kernel's types."""
        if not torch.is_autocast_enabled("cpu"):
            return self.in_pytorch(inputs, *options)
        with torch.autocast("cpu", enabled=False):
            return self.in_pytorch(inputs, *options)

    def _through_dispatcher(self, inputs: Inputs, save: bool, options: Inputs) -> list[Tensor]:
        """Call ``torch.ops.seqkern.<name>``, which a graph can hold, and drop what it saves."""
        tokens = [each.token if isinstance(each, Handle) else each for each in options]
        given = [int(tensor is not None) for tensor in inputs]  # the tracer takes no bools
        tensors = [tensor for tensor in inputs if tensor is not None]
        outputs: list[Tensor] = self.registered(tensors, given, save, *tokens)
        return outputs[: len(outputs) - self.saves * save]

    def _keep(self, ctx: Any, inputs: Inputs, outputs: Inputs, options: Inputs) -> None:
        """Keep what the backward pass needs.

        Tensors go only through save_for_backward(), so that checkpointing and offloading reach them
        all.
        """
        saved = outputs if self.reads_results else outputs[len(outputs) - self.saves :]
        ctx.save_for_backward(*inputs, *saved)
        ctx.input_count, ctx.options = len(inputs), options

    def _backward(self, ctx: Any, grads: Inputs, needed: Sequence[bool], direct: bool) -> Inputs:
        """Compute each input's gradient, or None. With `direct`, bypass the dispatcher."""
        tensors = ctx.saved_tensors
        inputs, saved = tensors[: ctx.input_count], tensors[ctx.input_count :]
        if torch.is_grad_enabled() or (direct and not _are_plain(grads)):
            found = self._differentiate(inputs, grads, needed, _values(ctx.options))
        elif direct:
            arguments = inputs, saved, grads, needed, ctx.options
            found = _profiled(f"{self.name}_backward", self._gradient_tensors, *arguments)
        else:
            found = self.registered_gradients(inputs, saved, grads, needed, *ctx.options)
        return _spread(found, needed)

    def _gradient_tensors(
        self, inputs: Inputs, saved: Inputs, grads: Inputs, needed: Sequence[bool], options: Inputs
    ) -> list[Tensor]:
        """Run `gradients` on tensors, and return only the gradients that are needed."""
        arrays = as_arrays(inputs), as_arrays(saved), as_arrays(grads)
        found = self.gradients(*arrays, needed, *options)
        # Inputs that never have a gradient may be left off the end.
        wanted = itertools.compress(zip(found, inputs, strict=False), needed)
        return [_as_gradient(gradient, tensor) for gradient, tensor in wanted]

    def _differentiate(
        self, inputs: Inputs, grads: Inputs, needed: Sequence[bool], options: Inputs
    ) -> Sequence[Tensor]:
        """Compute gradients by running the call again on PyTorch's own operators.

        That serves second derivatives, and batched or dual gradients, which the kernels cannot.
        """
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Without the aliases, an input computed from another would be counted twice.
            inputs = [t.view_as(t) if need else t for t, need in zip(inputs, needed, strict=True)]
            results = self._without_kernels(inputs, options)
            used = [g is not None and r.requires_grad for r, g in zip(results, grads, strict=True)]
            return torch.autograd.grad(
                list(itertools.compress(results, used)),
                list(itertools.compress(inputs, needed)),
                list(itertools.compress(grads, used)),
                create_graph=create_graph,
                allow_unused=True,
            )

    def _registered_run(self, tensors: Inputs, given: Inputs, save: bool, *options: Any) -> Inputs:
        return self.run(_spread(tensors, given), save, *_values(options))

    def _registered_empty_outputs(self, tensors: Inputs, given: Inputs, *rest: Any) -> Inputs:
        return self.empty_outputs(_spread(tensors, given), *rest)

    def _registered_gradients(
        self, inputs: Inputs, saved: Inputs, grads: Inputs, needed: Sequence[bool], *options: Any
    ) -> list[Tensor]:
        found = self._gradient_tensors(inputs, saved, grads, needed, _values(options))
        return [gradient.contiguous() for gradient in found]

    def _registered_setup(self, ctx: Any, inputs: Inputs, output: Inputs) -> None:
        tensors, ctx.given, _, *options = inputs
        self._keep(ctx, _spread(tensors, ctx.given), output, options)
        ctx.needed = [t is not None and t.requires_grad for t in _spread(tensors, ctx.given)]
        ctx.mark_non_differentiable(*output[len(output) - self.saves :])
        ctx.set_materialize_grads(False)

    def _registered_backward(self, ctx: Any, grads: Inputs) -> Inputs:
        found = self._backward(ctx, grads[: len(grads) - self.saves], ctx.needed, direct=False)
        return list(itertools.compress(found, ctx.given)), None, None, *[None] * len(ctx.options)


class _Direct(torch.autograd.Function):
    """Runs an operator under autograd without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, operator: Operator, options: Inputs, *inputs: Tensor | None) -> Any:
        outputs = _profiled(operator.name, operator.run, inputs, True, *options)
        operator._keep(ctx, inputs, outputs, options)
        ctx.operator = operator
        ctx.set_materialize_grads(False)
        return tuple(outputs[: len(outputs) - operator.saves])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        return None, None, *ctx.operator._backward(ctx, grads, ctx.needs_input_grad[2:], True)


def _profiled(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function, under the name in torch.profiler that the dispatcher would give it."""
    if not is_profiling():
        return function(*arguments)
    with torch.profiler.record_function(f"seqkern::{name}"):
        return function(*arguments)


@outside_graphs  # type: ignore[untyped-decorator]
def _outside_graphs(operator: Operator, *arguments: Any) -> Any:
    return operator(*arguments)


def can_be_sparse(asked: bool) -> bool:
    """True if `in_pytorch` should give sparse gradients. torch.func has only dense ones."""
    return asked and not is_transformed()


def _as_gradient(gradient: Any, tensor: Tensor) -> Tensor:
    if not isinstance(gradient, SparseRows):
        return torch.from_numpy(gradient)
    rows, values = map(torch.from_numpy, gradient)
    return torch.sparse_coo_tensor(
        rows[None], values, tensor.shape, device="cpu", is_coalesced=True, check_invariants=False
    )


def _spread(values: Inputs, present: Sequence[bool]) -> list[Any]:
    """Undo itertools.compress(), with None in the gaps."""
    each = iter(values)
    return [next(each) if there else None for there in present]


def _values(options: Inputs) -> list[Any]:
    """Replace each Handle or token among the options with the object that it stands for."""
    return [
        each.value
        if isinstance(each, Handle)
        else _tokens[int(each)].value
        if isinstance(each, Tensor)
        else each
        for each in options
    ]


def _are_plain(grads: Inputs) -> bool:
    """True if the kernels can read these gradients."""
    return choose_route(grads) in ON_KERNELS and not any(
        grad is not None and is_batched_gradient(grad) for grad in grads
    )


def _empty_gradients(
    inputs: Inputs, saved: Inputs, grads: Inputs, needed: Sequence[bool], *options: Any
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in itertools.compress(inputs, needed)]
