"""PyTorch's GRUs and LSTMs, whose layout is seqkern's own."""

import re
from collections.abc import Mapping
from typing import Any

from seqkern.convert._shared import (
    errors_in,
    identify_cell,
    is_instance,
    listing,
    make_stack,
    read_batch_first,
    to_array,
)
from seqkern.recurrent import GRU, LSTM, GRUStack, LSTMStack

# A cell's parameters have no suffix.
_PARAMETER = re.compile(r"(weight_(?:ih|hh|hr)|bias_(?:ih|hh))(?:_l(0|[1-9][0-9]*)(_reverse)?)?")


def from_torch(
    source: Any, prefix: str = "", *, batch_first: bool | None = None
) -> GRUStack | LSTMStack:
    """Convert a PyTorch GRU or LSTM, or its saved parameters.

    Parameters
    ----------
    source : torch.nn.Module or mapping
        An ``nn.GRU``, ``nn.LSTM``, ``nn.GRUCell`` or ``nn.LSTMCell``, a module that holds one, or a
        mapping of their parameter names to arrays: a state dict, or what ``np.load`` or
        safetensors' ``load_file`` returns.
    prefix : str
        What comes before the layer's parameter names, such as ``"encoder.rnn"``.
    batch_first : bool, optional
        Whether the result reads 3-D input as (B, T, E) or (T, B, E). If it is left out, the result
        of a time-major module refuses 3-D input, and any other reads (B, T, E).

    Returns
    -------
    GRUStack or LSTMStack
        It computes what the module does in ``eval()`` mode. Half precision becomes float32.

    Raises
    ------
    ValueError
        If the layer may compute something else: it has its own ``forward``, forward hooks, or other
        parameters under its prefix.

    Examples
    --------
    >>> sk.convert.from_torch({"weight_ih": np.ones((12, 2)), "weight_hh": np.ones((12, 4))})
    GRUStack([GRU(input_size=2, hidden_size=4, dtype=float64)])
    """
    is_module = is_instance(source, "torch.nn", "Module")
    parameters = source.state_dict() if is_module else source
    if not isinstance(parameters, Mapping):
        raise TypeError(
            f"source must be a PyTorch module or a mapping of names to arrays, not "
            f"{type(source).__name__}; load a file first, with torch.load, np.load or safetensors"
        )
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, not {prefix!r}")
    prefix = _find_prefix(parameters, prefix)
    kinds, levels = _find_layers(parameters, prefix)
    time_major = is_module and not getattr(_plain_layer(source, prefix), "batch_first", True)
    batch_first = read_batch_first(batch_first, time_major)

    def convert(suffix: str) -> GRU | LSTM:
        keys = {kind: prefix + kind + suffix for kind in kinds}
        weights: dict[str, Any] = {k: to_array(parameters[key], key) for k, key in keys.items()}
        # A projection makes weight_hh (4H, P), and only LSTMs have one.
        is_lstm = "weight_hr" in weights or (
            identify_cell(weights["weight_hh"], keys["weight_hh"], gate_axis=0)[0] == "LSTM"
        )
        cell = LSTM if is_lstm else GRU
        with errors_in(f"{prefix}*{suffix}"):
            return cell(**weights, reverse="_reverse" in suffix, batch_first=batch_first)

    return make_stack([list(map(convert, level)) for level in levels])


def _find_prefix(source: Mapping[Any, Any], prefix: str) -> str:
    matches = (re.match(r"(.*?)(parametrizations\.)?weight_(ih|hh)", str(key)) for key in source)
    prefixes = sorted({match[1] for match in matches if match})
    for spelling in (prefix, prefix + "."):
        if spelling in prefixes:
            return spelling
    if prefixes:
        raise ValueError(
            f"source has no GRU or LSTM under prefix={prefix!r}; "
            f"it has recurrent weights under {listing(prefixes)}"
        )
    raise ValueError(
        "source has no GRU or LSTM: no name holds 'weight_ih' or 'weight_hh'. "
        f"Found {listing(source)}"
    )


def _find_layers(source: Mapping[Any, Any], prefix: str) -> tuple[list[str], list[list[str]]]:
    """The kinds of parameter, and what follows them in each layer and direction."""
    names = {k.removeprefix(prefix) for k in source if isinstance(k, str) and k.startswith(prefix)}
    matches = list(filter(None, map(_PARAMETER.fullmatch, names)))
    layers = sorted({int(match[2]) for match in matches if match[2]})
    if layers != list(range(len(layers))):
        raise ValueError(f"source lacks some layers; it has only those numbered {listing(layers)}")
    directions = ["", "_reverse"] if any(match[3] for match in matches) else [""]
    levels = [[f"_l{layer}{direction}" for direction in directions] for layer in layers] or [[""]]

    kinds, found = ["weight_ih", "weight_hh"], {match[1] for match in matches}
    for optional in (["bias_ih", "bias_hh"], ["weight_hr"]):
        if found.intersection(optional):
            kinds += optional
    expected = {kind + suffix for level in levels for suffix in level for kind in kinds}
    if unknown := names - expected:
        raise ValueError(
            f"source has {listing(prefix + name for name in sorted(unknown))}, which a plain GRU "
            "or LSTM does not. Make pruning or a parametrization permanent first; if these play no "
            "part in the layer, pass a mapping without them"
        )
    if missing := expected - names:
        raise ValueError(f"source lacks {listing(prefix + name for name in sorted(missing))}")
    return kinds, levels


def _plain_layer(model: Any, prefix: str) -> Any:
    """The module that owns the parameters under `prefix`, if they alone say what it computes."""
    layer = dict(model.named_modules(remove_duplicate=False)).get(prefix.rpartition(".")[0], model)
    if "forward" in vars(layer) or not all(_is_standard(layer, m) for m in ("forward", "__call__")):
        cause = "a forward that is not PyTorch's or seqkern's"
    elif layer._forward_hooks or layer._forward_pre_hooks:
        cause = "forward hooks"
    else:
        return layer
    raise ValueError(
        f"{type(layer).__name__} has {cause}, so it may compute anything; "
        "to convert just the plain layer inside it, pass the state_dict()"
    )


def _is_standard(layer: Any, method: str) -> bool:
    owner = next(cls for cls in type(layer).__mro__ if method in vars(cls))
    return f"{owner.__module__}.".startswith(("torch.nn.modules.", "seqkern.torch."))
