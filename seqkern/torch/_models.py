"""Moves a whole PyTorch model's layers onto seqkern, by changing their classes."""

import warnings
from collections.abc import Mapping
from typing import Any, get_args

from torch import nn

from seqkern._adapter_api import Precision, read_flag
from seqkern.torch._copying import Model, copy_of
from seqkern.torch._frozen import FrozenGRU, FrozenGRUCell, FrozenLinear, FrozenLSTM, FrozenLSTMCell
from seqkern.torch._gru import GRU
from seqkern.torch._lstm import LSTM
from seqkern.torch._prepared import Prepared, can_be_prepared, prepare
from seqkern.torch._report import check_model, is_recurrent, obstacle_in, report
from seqkern.torch._subclasses import Replacement, class_for

_DROP_INS: Mapping[type, type] = {nn.GRU: GRU, nn.LSTM: LSTM}
_FROZEN: Mapping[type, type] = {
    nn.GRU: FrozenGRU,
    nn.LSTM: FrozenLSTM,
    nn.GRUCell: FrozenGRUCell,
    nn.LSTMCell: FrozenLSTMCell,
    nn.Linear: FrozenLinear,
}
# A smaller linear layer gains about a microsecond, which is not worth any rounding.
_FEWEST_LINEAR_WEIGHTS = 1024


def accelerate(model: Model) -> Model:
    """Make every ``nn.GRU`` and ``nn.LSTM`` in a model seqkern's, in place.

    Only their class changes, so parameters, hooks, optimisers and state dicts are untouched, and
    the model trains as before. A subclass's own code still runs, with seqkern as its ``super()``.
    It warns if the model has recurrent layers and none was changed; `report` has the reasons.

    Parameters
    ----------
    model : torch.nn.Module

    Returns
    -------
    torch.nn.Module
        `model` itself.

    Examples
    --------
    >>> import torch, seqkern.torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.LSTM(8, 16))
    >>> isinstance(seqkern.torch.accelerate(model)[1], seqkern.torch.LSTM)
    True
    """
    check_model(model)
    for layer in model.modules():
        if not isinstance(layer, Replacement) and (kind := _new_class(layer, _DROP_INS)):
            layer.__class__ = kind
    _warn_if_unchanged(model)
    return model


def freeze(model: Model, precision: Precision = "full", *, inplace: bool = False) -> Model:
    """Ready a model for inference, with the weights of its recurrent and linear layers prepared.

    That covers GRUs, LSTMs, their cells and subclasses, and plain linear layers of 1,024 weights
    or more. They keep their parameters, and prepare them again after any change. A call that needs
    gradients, or is traced, runs on the parameters, in full precision. It warns as `accelerate`
    does.

    Parameters
    ----------
    model : torch.nn.Module
    precision : {"full", "int16", "int8"}
        Small matrices stay in float32, where integers would be slower.
    inplace : bool
        Change and return `model` itself. Otherwise it is left alone, and a copy is returned.

    Returns
    -------
    torch.nn.Module
        In evaluation mode, with no parameter that requires a gradient. To train it again, call
        its ``train()`` and ``requires_grad_()``.

    Raises
    ------
    TypeError
        If the model cannot be copied, or its copy would still use the original.

    Examples
    --------
    >>> import torch, seqkern.torch
    >>> lstm, x = torch.nn.LSTM(8, 16), torch.randn(5, 3, 8)
    >>> frozen = seqkern.torch.freeze(lstm, "int16")
    >>> torch.allclose(frozen(x)[0], lstm(x)[0], atol=1e-3)
    True
    """
    if precision not in get_args(Precision):
        raise ValueError(f"precision must be one of {get_args(Precision)}, not {precision!r}")
    check_model(model)
    frozen = model if read_flag(inplace, "inplace") else copy_of(model)
    # All that can fail comes before any change.
    changes: list[tuple[Any, type, Prepared | None]] = []
    for layer in frozen.modules():
        if (kind := _new_class(layer, _FROZEN)) and can_be_prepared(layer):
            changes.append((layer, kind, prepare(layer, precision)))
        elif not isinstance(layer, Replacement) and (kind := _new_class(layer, _DROP_INS)):
            changes.append((layer, kind, None))
    for layer, kind, prepared in changes:
        if prepared is not None:
            layer._seqkern_prepared = prepared
        layer.__class__ = kind
    frozen.eval()
    for parameter in frozen.parameters():
        if parameter.is_leaf:
            parameter.requires_grad = False
    _warn_if_unchanged(frozen)
    return frozen


def _new_class(layer: Any, replacements: Mapping[type, type]) -> type | None:
    """Choose a layer's new class from `replacements`, or return None if it must keep its own."""
    ours = next((ours for kind, ours in replacements.items() if isinstance(layer, kind)), None)
    if ours is FrozenLinear:
        # The owners of PyTorch's own subclasses read the weights, and never call the layer.
        is_plain = type(layer) in (nn.Linear, FrozenLinear) and "forward" not in vars(layer)
        is_large = is_plain and layer.in_features * layer.out_features >= _FEWEST_LINEAR_WEIGHTS
        return ours if is_large else None
    return None if ours is None or obstacle_in(layer) else class_for(layer, ours)


def _warn_if_unchanged(model: nn.Module) -> None:
    layers, (replaced, skipped) = dict(model.named_modules()), report(model)
    if skipped and not any(is_recurrent(layers[name]) for name in replaced):
        name, reason = next(iter(skipped.items()))
        warnings.warn(
            f"none of the model's recurrent layers runs on seqkern. For {name or 'the model'!r}: "
            f"{reason}. seqkern.torch.report(model) lists them all",
            stacklevel=3,
        )
