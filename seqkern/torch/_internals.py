"""Looks up every private name of PyTorch that seqkern.torch uses.

One that this PyTorch lacks is listed in `MISSING`, and `choose_route` then sends calls to PyTorch.
"""

import ctypes
import operator
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])

MISSING: list[str] = []


def _never(*_: object) -> bool:
    return False


def _find(path: str, stand_in: Any = _never) -> Any:
    """Get an attribute of torch. If it is absent, list it in MISSING and return `stand_in`."""
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        MISSING.append(f"torch.{path}")
        return stand_in


def _assert_now(condition: Tensor, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


# The first two have public forms, which take twice as long.
is_jit_tracing = _find("_C._is_tracing")
is_any_autocast_on = _find("_C._is_any_autocast_enabled")
is_profiling = _find("autograd._profiler_enabled")
count_dispatch_modes = _find("_C._len_torch_dispatch_stack")
count_function_modes = _find("_C._len_torch_function_stack")
_is_key_included = _find("_C._dispatch_tls_is_dispatch_key_included")
_PRE_DISPATCH = _find("_C.DispatchKey.PreDispatch")
_are_transforms_active = _find("_C._are_functorch_transforms_active")
_is_wrapped = _find("_C._functorch.is_functorch_wrapped_tensor")
_transform_levels = _find("_C._functorch.get_interpreter_stack", list)
_VMAP = _find("_C._functorch.TransformType.Vmap")
_HAS_DUAL_LEVEL = _find("autograd.forward_ad._current_level", None) is not None

is_batched_gradient = _find("_C._functorch.is_legacy_batchedtensor")  # by is_grads_batched=True
is_lazy_zero = _find("Tensor._is_zerotensor")
assert_in_graph = _find("_assert_async", _assert_now)
# Unlike torch.compiler.disable, it imports the compiler only when its result is called.
outside_graphs = _find("_disable_dynamo", torch.compiler.disable)
has_avx512_bfloat16 = _find("cpu._is_avx512_bf16_supported")
has_amx = _find("cpu._is_amx_tile_supported")

storage_key_of = _find("_C._storage_address")
# These two are used by name elsewhere, so only their presence is checked.
_find("Tensor._version")
_find("nn.RNNBase._update_flat_weights")
VERSION = "_version"  # of a tensor
# In a module's __dict__: its parameters by name, and the weights that an RNN's forward will use.
PARAMETERS, FLAT_WEIGHTS = "_parameters", "_flat_weights"
# What the forward of PyTorch's GRU and LSTM calls, and a subclass can therefore change.
STEPS_OF_FORWARD = (
    "_update_flat_weights",
    "check_forward_args",
    "check_hidden_size",
    "check_input",
    "permute_hidden",
)


def _storage_fields(tensor: Tensor) -> Any:
    """View the first words of a tensor's C++ storage, since PyTorch 2.7 has no calls for them.

    They are its class, its reference counts, its memory's address, and that memory's owner and
    deleter. _storage_fields_work() tests that layout.
    """
    return (ctypes.c_size_t * 5).from_address(storage_key_of(tensor))


def address_of_user_count(tensor: Tensor) -> int:
    """Find the uint32 that counts the tensors of a tensor's storage, and its Python object."""
    return ctypes.addressof(_storage_fields(tensor)) + ctypes.sizeof(ctypes.c_size_t)


def owns_memory(tensor: Tensor) -> bool:
    """True if PyTorch allocated a tensor's memory, and not NumPy, say, or a mapped file."""
    _, _, address, *owner = _storage_fields(tensor)
    return address in owner


def _storage_fields_work() -> bool:
    """True if this PyTorch lays out a storage as _storage_fields() expects."""
    own, borrowed = torch.empty(1, device="cpu"), torch.from_numpy(np.zeros(1))
    count = ctypes.c_uint32.from_address(address_of_user_count(own))
    alone, users = count.value, [own.untyped_storage(), own.detach(), own.data]
    counts = alone, count.value
    return counts == (1, 1 + len(users)) and owns_memory(own) and not owns_memory(borrowed)


if not MISSING and not _storage_fields_work():
    MISSING.append("the storage layout of PyTorch 2.7 to 2.13")


def records_before_dispatch() -> bool:
    """True if a tracer is recording operators before dispatch, as torch.export does."""
    return _is_key_included(_PRE_DISPATCH)  # type: ignore[no-any-return]


def constant_in_graphs(function: Function) -> Function:
    """Have Dynamo run a function once, and not trace it. The public decorator imports Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_in_graphs
def is_exporting() -> bool:
    """True if Dynamo is tracing for torch.export. Before 2.12, the public call always says so."""
    try:
        tracer = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
        return bool(torch.compiler.is_exporting() or tracer.export)
    except (AttributeError, KeyError):
        return True


def is_transformed() -> bool:
    """True if torch.func or forward-mode differentiation is at work."""
    return _are_transforms_active() or (_HAS_DUAL_LEVEL and forward_ad._current_level >= 0)


def is_mapped(tensor: Tensor) -> bool:
    """True if torch.vmap may hide an axis of a tensor."""
    return (
        is_transformed()
        and _is_wrapped(tensor)
        and any(level.key() == _VMAP for level in _transform_levels())
    )


def weight_names_of(layer: Any) -> list[str]:
    """Get the names of a GRU's or LSTM's weights, in PyTorch's order."""
    return layer._flat_weights_names  # type: ignore[no-any-return]


def flat_weights_of(layer: Any) -> list[Any]:
    """Get the weights that PyTorch's own forward would use for a GRU or LSTM."""
    names = weight_names_of(layer)
    if MISSING or torch.compiler.is_dynamo_compiling():
        return [getattr(layer, name) for name in names]
    # A program may have replaced a parameter or a flat weight. PyTorch's own check for that takes
    # microseconds, so it runs only if the two differ.
    if not all(map(operator.is_, layer._flat_weights, map(layer._parameters.get, names))):
        layer._update_flat_weights()
    return list(layer._flat_weights)


class StateHooks(torch.nn.Module):
    """A module that takes part in the saving and loading of its state dict."""

    def _on_state_saved(self, state: dict[str, Any], prefix: str) -> None:
        """Add any entries to `state`, which already has the module's own tensors."""

    def _on_state_loading(self, state: dict[str, Any], prefix: str) -> str | None:
        """Adjust `state`, a copy, before it is loaded. Return a reason to refuse it, or None."""
        return None

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        self._on_state_saved(destination, prefix)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        if reason := self._on_state_loading(state_dict, prefix):
            arguments[-1].append(reason)  # PyTorch's error_msgs
        else:
            super()._load_from_state_dict(state_dict, prefix, *arguments)
