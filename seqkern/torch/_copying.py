"""Copies a model, and makes sure that the copy no longer uses the original."""

import copy
import dis
import gc
import itertools
import logging
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Model = TypeVar("Model", bound=nn.Module)

_ADVICE = "pass inplace=True to freeze the model itself"
# A search for references stops at these, since each leads to the whole program.
_NOT_FOLLOWED = type, types.ModuleType, types.FrameType, logging.Logger
# The globals of these packages are not searched: they hold registries, and no model's own code.
_LIBRARIES = {"torch", "seqkern", *sys.stdlib_module_names}


def _used_by(function: types.FunctionType) -> list[Any]:
    """List what a function can reach: its closure, its defaults and the globals that it names."""
    used = [function.__closure__, function.__defaults__, function.__kwdefaults__]
    if str(function.__globals__.get("__name__")).partition(".")[0] not in _LIBRARIES:
        codes = [function.__code__]
        for code in codes:
            codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
            names = [i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL"]
            used += map(function.__globals__.get, names)
    return used


def _used_by_methods(kind: type) -> list[Any]:
    """List the closures of a module's methods, and the modules and tensors that forward names.

    Their other globals, such as a program's settings, mostly hold a model without calling it.
    """
    used: list[Any] = []
    for owner in kind.__mro__:
        if owner.__module__.partition(".")[0] not in _LIBRARIES:
            for name, method in vars(owner).items():
                if type(method) is types.FunctionType:
                    named = _used_by(method) if name == "forward" else []
                    used += [each for each in named if isinstance(each, nn.Module | Tensor)]
                    used.append(method.__closure__)
    return used


def _reachable_from(root: Any, through_code: bool) -> Iterator[Any]:
    """Yield every object that `root` holds, however deeply.

    With `through_code`, also follow weak references, and what functions and methods use.
    """
    waiting, seen, classes = [root], {}, set()
    while waiting:
        each = waiting.pop()
        kind = type(each)  # isinstance() would look through a proxy, and run its code
        if id(each) in seen or issubclass(kind, _NOT_FOLLOWED):
            continue
        seen[id(each)] = each
        yield each
        if kind is types.FunctionType:
            held = _used_by(each) if through_code else []
        elif issubclass(kind, weakref.ref):
            # A GRU or LSTM has weak references to weights, which it only compares.
            held = [each()] if through_code and not isinstance(each(), Tensor) else []
        else:
            held = gc.get_referents(each)
            if through_code and issubclass(kind, nn.Module) and kind not in classes:
                classes.add(kind)
                held += _used_by_methods(kind)
        waiting += filter(gc.is_tracked, held)


def copy_of(model: Model) -> Model:
    """Make a deep copy that uses no part of the original, or raise a TypeError if that fails."""
    try:
        # Tensors made in inference mode have no version counter, and are slower to watch.
        with torch.inference_mode(False), torch.no_grad():
            # deepcopy refuses a tensor that autograd computed, such as a pruned weight or a state.
            computed = {
                id(each): each.detach().clone()
                for each in _reachable_from(model, through_code=False)
                if issubclass(type(each), Tensor) and not each.is_leaf
            }
            twin = copy.deepcopy(model, computed)
    except MemoryError:
        raise
    except Exception as error:
        raise TypeError(f"the model cannot be copied ({error}); {_ADVICE}") from error
    parts = itertools.chain(model.named_modules(), model.named_parameters(), model.named_buffers())
    names = {id(part): name for name, part in parts}
    for each in _reachable_from(twin, through_code=True):
        if id(each) in names:
            part = f"the original's {names[id(each)]!r}" if names[id(each)] else "the original"
            raise TypeError(
                f"a copy of the model would still use {part}, since a function, hook or weak "
                f"reference in the model holds it, and those are not copied; {_ADVICE}"
            )
    return twin
