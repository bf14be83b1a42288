"""Reports which layers of a model run on seqkern, and why the other recurrent ones do not."""

from typing import NamedTuple

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from seqkern._adapter_api import Count, Formats, counts_of, shares_of
from seqkern.torch._internals import MISSING
from seqkern.torch._subclasses import Replacement, obstacle_in_subclass

_RECURRENT_NAMES = {f"{cell}{form}" for cell in ("GRU", "LSTM", "RNN") for form in ("", "Cell")}
_TO_ONNX = "or export it to ONNX and use seqkern.onnx"


class Report(NamedTuple):
    """The layers that run on seqkern, and the reason for each recurrent one that does not."""

    replaced: list[str]
    skipped: dict[str, str]

    def __repr__(self) -> str:
        rows = [(name, "seqkern") for name in self.replaced]
        rows += [(name, f"PyTorch: {reason}") for name, reason in self.skipped.items()]
        rows = [("layer", "runs on"), *((name or "(the model)", where) for name, where in rows)]
        width = max(len(name) for name, _ in rows)
        return "\n".join(f"{name:{width}}  {where}" for name, where in rows)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        held = getattr(model, "__dict__", {}).items()
        names = [f"model.{name}" for name, value in held if isinstance(value, nn.Module)]
        raise TypeError(
            f"model must be a torch.nn.Module, not {type(model).__name__}"
            + (f"; pass the module that it holds: {' or '.join(names)}" if names else "")
        )
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError(
            f"model is TorchScript, whose layers cannot be replaced; pass its source, {_TO_ONNX}"
        )


def _is_quantised(layer: nn.Module) -> bool:
    return any(
        kind.__module__.startswith("torch.ao.") and kind.__name__ in _RECURRENT_NAMES
        for kind in type(layer).__mro__
    )


def is_recurrent(layer: nn.Module) -> bool:
    if isinstance(layer, torch.jit.ScriptModule):
        return getattr(layer, "original_name", None) in _RECURRENT_NAMES
    return isinstance(layer, nn.RNNBase | nn.RNNCellBase) or _is_quantised(layer)


def obstacle_in(layer: nn.Module) -> str | None:
    """Say why a recurrent layer's class cannot be changed and what to do, or return None."""
    if isinstance(layer, torch.jit.ScriptModule):
        return f"it is TorchScript; use the module that was scripted or traced, {_TO_ONNX}"
    if _is_quantised(layer):
        return "it is quantised already; freeze the float model in 'int8' instead"
    if not isinstance(layer, nn.GRU | nn.LSTM | nn.GRUCell | nn.LSTMCell):
        return "seqkern has only GRUs and LSTMs; train one of those in its place"
    if "forward" in vars(layer):
        return "its forward was replaced on the instance; call seqkern before what replaces it"
    if is_parametrized(layer):
        return "it is parametrized; call seqkern first, or after remove_parametrizations()"
    return obstacle_in_subclass(layer)


def _reason_to_skip(layer: nn.Module) -> str | None:
    """Say why a layer does not run on seqkern, or return None if it does."""
    if MISSING:
        return f"this PyTorch lacks {MISSING[0]}; install a seqkern that knows {torch.__version__}"
    if isinstance(layer, Replacement):
        devices = {weight.device.type for weight in layer.parameters()} - {"cpu"}
        return f"it is on {min(devices)}; move it to the CPU" if devices else None
    if obstacle := obstacle_in(layer):
        return obstacle
    if isinstance(layer, nn.RNNCellBase):
        return "only freeze() takes a cell, and only one with plain parameters on the CPU"
    return "it is unchanged, or was built anew since; call accelerate() or freeze() on it"


def report(model: nn.Module) -> Report:
    """List the layers that run on seqkern, and say why any other recurrent layer does not.

    Parameters
    ----------
    model : torch.nn.Module

    Returns
    -------
    replaced : list of str
        The names of the layers that run on seqkern, as ``named_modules()`` gives them.
    skipped : dict of str to str
        For each other recurrent layer, the reason and the way forward. The pair prints as a table.

    Examples
    --------
    >>> import torch, seqkern.torch
    >>> model = torch.nn.Sequential(torch.nn.GRU(4, 8), torch.nn.RNN(8, 8))
    >>> seqkern.torch.report(seqkern.torch.accelerate(model))
    layer  runs on
    0      seqkern
    1      PyTorch: seqkern has only GRUs and LSTMs; train one of those in its place
    """
    if not isinstance(model, torch.jit.ScriptModule):
        check_model(model)
    found = Report([], {})
    for name, layer in model.named_modules():
        if is_recurrent(layer) or isinstance(layer, Replacement):
            reason = _reason_to_skip(layer)
            if reason is None:
                found.replaced.append(name)
            elif is_recurrent(layer):
                found.skipped[name] = reason
    return found


def formats(model: nn.Module) -> Formats:
    """Give for each frozen weight matrix the share of the rows so far that each format has taken.

    A small matrix stays in float32, and a row whose error would be too large takes a finer format
    than the model's precision. A model that was loaded or copied has none until its first call.

    Examples
    --------
    >>> import torch, seqkern.torch
    >>> seqkern.torch.formats(seqkern.torch.freeze(torch.nn.GRU(8, 64), "int8"))
    {'weight_ih_l0': {'full': 1.0}, 'weight_hh_l0': {'int8': 1.0}}
    """
    check_model(model)
    counts: list[Count] = []
    for name, layer in model.named_modules():
        prepared = getattr(layer, "_seqkern_prepared", None)
        if snapshot := prepared and prepared.value.snapshot:
            own = f"{name}.weight".lstrip(".") if isinstance(layer, nn.Linear) else name
            suffix = "_l0" if isinstance(layer, nn.RNNCellBase) else ""  # a cell has none
            for engine in snapshot.engines.values():
                counts += ((n.removesuffix(suffix), *rest) for n, *rest in counts_of(own, engine))  # type: ignore[misc]
    return shares_of(counts)
