"""One line for a whole PyTorch model."""

import copy
from typing import Any, TypeVar, get_args

import torch
from torch import Tensor, nn

from seqkern._types import Precision
from seqkern.torch._bridge import kernels_can_serve
from seqkern.torch._frozen import FrozenGRU, FrozenGRUCell, FrozenLinear, FrozenLSTM, FrozenLSTMCell
from seqkern.torch._gru import GRU
from seqkern.torch._lstm import LSTM

Model = TypeVar("Model", bound=nn.Module)

# By exact class, since a subclass may compute anything.
_DROP_INS: dict[type, type] = {nn.GRU: GRU, nn.LSTM: LSTM}
_FROZEN: dict[type, Any] = {
    GRU: FrozenGRU,
    LSTM: FrozenLSTM,
    nn.GRUCell: FrozenGRUCell,
    nn.LSTMCell: FrozenLSTMCell,
    nn.Linear: FrozenLinear,
}
_FROZEN |= {kind: kind for kind in _FROZEN.values()}
# A smaller linear layer gains about a microsecond, which is not worth any rounding.
_FEWEST_LINEAR_WEIGHTS = 1024


def accelerate(model: Model) -> Model:
    """Make every plain ``nn.GRU`` and ``nn.LSTM`` in a model seqkern's, in place.

    Only their class changes, so parameters, hooks, optimisers and state dicts are untouched, and
    the model trains as before. Subclasses, and layers with a replaced ``forward``, are left alone.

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
    for layer in _layers_of(model):
        if type(layer) in _DROP_INS:
            layer.__class__ = _DROP_INS[type(layer)]
    return model


def freeze(model: Model, precision: Precision = "full") -> Model:
    """Copy a model for inference, with the weights of its recurrent and linear layers prepared.

    That covers plain GRUs, LSTMs, their cells, and linear layers of 1,024 weights or more. They
    keep their parameters, and prepare them again after any change. A call that needs gradients, or
    is traced, runs on the parameters, in full precision.

    Parameters
    ----------
    model : torch.nn.Module
        It is not changed.
    precision : {"full", "int16", "int8"}

    Returns
    -------
    torch.nn.Module
        In evaluation mode, with no parameter that requires a gradient.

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
    frozen = accelerate(_copy_of(model)).eval()
    for parameter in frozen.parameters():
        parameter.requires_grad = False
    for layer in _layers_of(frozen):
        if _can_freeze(layer):
            layer.__class__ = _FROZEN[type(layer)]
            layer.prepare(precision)
    return frozen


def _layers_of(model: nn.Module) -> list[Any]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("model is TorchScript, whose layers cannot be replaced; pass its source")
    return [layer for layer in model.modules() if "forward" not in vars(layer)]


def _copy_of(model: Model) -> Model:
    # deepcopy refuses a tensor that autograd computed, such as a pruned weight or a kept state.
    attributes = [value for layer in _layers_of(model) for value in vars(layer).values()]
    computed = {
        id(value): value.detach().clone()
        for value in torch.utils._pytree.tree_leaves(attributes)
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(model, computed)


def _can_freeze(layer: Any) -> bool:
    if type(layer) not in _FROZEN:
        return False
    weights = dict(layer.named_parameters(recurse=False))
    return (
        # Pruning and weight_norm compute the weights anew before each call.
        not any(name.endswith(("_orig", "_v")) for name in weights)
        and kernels_can_serve(weights.values())
        and all(weight.is_floating_point() for weight in weights.values())
        and (not isinstance(layer, nn.Linear) or layer.weight.numel() >= _FEWEST_LINEAR_WEIGHTS)
    )
