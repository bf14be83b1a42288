"""Converts the GRUs, LSTMs and linear layers in a state dict of Paddle 2 or 3."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from seqkern._adapter_api import Array
from seqkern.convert._shared import (
    errors_in,
    is_instance,
    listing,
    make_stack,
    read_batch_first,
    to_array,
    torch_layout_layer,
)
from seqkern.dense import Dense
from seqkern.recurrent import GRU, LSTM

# Matches a name after its prefix, and captures the level and direction, if any, and the parameter.
_PARAMETER = re.compile(
    r"(?:(?:(0|[1-9][0-9]*)\.)?cell(_fw|_bw)?\.)?(weight_(?:ih|hh|ho)|bias_(?:ih|hh))"
)
# A GRU or LSTM lists its cells' parameters again under PyTorch's names. Those are ignored, since
# they are wrong if one of the two biases is turned off.
_ALIAS = re.compile(r"(weight|bias)_(ih|hh)_l[0-9]+(_reverse)?")
_RECURRENT = re.compile(r"(.*?)(?<![^.])(([0-9]+\.)?cell(_fw|_bw)?\.)?weight_hh")
_NAMES = "StructuredToParameterName@@"  # an entry that paddle.save adds


def is_paddle_state(state: Mapping[Any, Any]) -> bool:
    """True if a mapping has something that only Paddle writes."""
    if isinstance(state, dict) and any(is_instance(v, "torch", "Tensor") for v in state.values()):
        return False
    keys = set(map(str, state))
    cells = (re.fullmatch(r"(.*)0\.cell(_fw)?\.weight_hh", key) for key in keys)
    return (
        _NAMES in keys
        or any(f"{cell[1]}weight_hh_l0" in keys for cell in cells if cell)
        or any(key.endswith(("._variance", ".weight_ho")) for key in keys)
        or (isinstance(state, dict) and any(map(_is_paddle_value, state.values())))
    )


def _is_paddle_value(value: object) -> bool:
    return is_instance(value, "paddle", "Tensor") or _is_named_array(value)


def _is_named_array(value: object) -> bool:
    """True if a value is a (name, array) pair, as paddle.save stores a tensor in a checkpoint."""
    return isinstance(value, tuple) and list(map(type, value)) == [str, np.ndarray]


def from_paddle_state(
    state: Mapping[str, Any], prefix: str = "", *, batch_first: bool | None = None
) -> Any:
    """Convert a GRU, LSTM or linear layer in a state dict of Paddle 2 or 3.

    Parameters
    ----------
    state : mapping
        Parameter names to tensors or arrays, as ``state_dict()`` or ``paddle.load`` gives them.
    prefix : str
        What comes before the parameter names of a ``GRU``, ``LSTM``, ``BiRNN``, one of their cells
        or a ``Linear``. A state records no ``is_reverse``, so an ``RNN``'s cell runs forward.
    batch_first : bool, optional
        Whether the result reads 3-D input as (B, T, E), the default, or as (T, B, E).

    Returns
    -------
    GRUStack, LSTMStack or Dense
        Half precision becomes float32.

    Examples
    --------
    >>> sk.convert.from_paddle_state({"fc.weight": [[1.0, 2.0], [3.0, 4.0]]}, "fc")([1, 0])
    array([1., 2.])
    """
    if not isinstance(state, Mapping):
        raise TypeError(
            f"state must be a mapping of names to arrays, not {type(state).__name__}; "
            "pass a layer's state_dict(), or open a file with paddle.load"
        )
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, not {prefix!r}")
    start = f"{prefix.removesuffix('.')}." if prefix else ""
    names = {key.removeprefix(start) for key in map(str, state) if key.startswith(start)} - {_NAMES}
    if "weight" in names:
        _refuse_others(names - {"weight", "bias"}, start)
        weight, *bias = (_array(state, start + name) for name in sorted(names, reverse=True))
        with errors_in(f"{start}*"):
            return Dense(weight.T, *bias)
    matches = list(filter(None, map(_PARAMETER.fullmatch, names)))
    if not matches and "weight_hh_l0" in names:
        raise ValueError(f"the layer under prefix={prefix!r} is PyTorch's; use from_torch")
    if not matches:
        raise ValueError(
            f"state has no GRU, LSTM or linear layer under prefix={prefix!r}; {_contents(state)}"
        )
    _refuse_others(
        {n for n in names if not (_PARAMETER.fullmatch(n) or _ALIAS.fullmatch(n))}, start
    )
    levels: dict[int, dict[str, dict[str, Array]]] = {}
    for match in matches:
        cell = levels.setdefault(int(match[1] or 0), {}).setdefault(match[2] or "", {})
        if cell.setdefault(match[3], array := _array(state, start + match[0])) is not array:
            raise ValueError(
                f"state has several layers under prefix={prefix!r}; {_contents(state)}"
            )
    is_whole = all(level.keys() in ({""}, {"_fw", "_bw"}) for level in levels.values())
    if not is_whole or sorted(levels) != list(range(len(levels))):
        raise ValueError(f"state lacks some levels or directions under prefix={prefix!r}")
    batch_first = read_batch_first(batch_first, False)
    with errors_in(f"{start}*"):
        return make_stack(
            [
                [_cell(level[side], side == "_bw", batch_first) for side in sorted(level)[::-1]]
                for _, level in sorted(levels.items())
            ]
        )


def _array(state: Mapping[str, Any], key: str) -> Array:
    value = state[key]
    if is_instance(value, "torch", "Tensor"):
        raise ValueError(f"{key} is a PyTorch tensor; use from_torch")
    array = to_array(value[1] if _is_named_array(value) else value, key)
    if array.dtype == np.uint16:  # Paddle's form of bfloat16, the upper half of a float32
        return (array.astype(np.uint32) << 16).view(np.float32)
    return array


def _cell(weights: dict[str, Any], reverse: bool, batch_first: bool | None) -> GRU | LSTM:
    if missing := {"weight_ih", "weight_hh"} - weights.keys():
        raise ValueError(f"a cell lacks its {min(missing)}")
    if "weight_ho" in weights:
        weights["weight_hr"] = weights.pop("weight_ho").T
    return torch_layout_layer(weights, "weight_hh", reverse=reverse, batch_first=batch_first)


def _refuse_others(names: set[str], start: str) -> None:
    if names:
        raise ValueError(
            f"state has {listing(start + name for name in sorted(names))}, which a plain layer "
            "does not; if these play no part in the layer, pass a mapping without them"
        )


def _contents(state: Mapping[str, Any]) -> str:
    """Describe the prefixes that a state does have, for an error message."""
    keys = list(map(str, state))
    found = {
        "recurrent weights under": {m[1] for m in map(_RECURRENT.fullmatch, keys) if m},
        "other weights under": {k[:-6] for k in keys if k.rpartition(".")[2] == "weight"},
    }
    hints = [f"{kind} {listing(sorted(prefixes))}" for kind, prefixes in found.items() if prefixes]
    return "it has " + ("; ".join(hints) or f"no weights, only {listing(keys)}; pass one of those")
