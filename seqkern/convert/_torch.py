"""PyTorch's GRUs, whose layout is seqkern's own."""

import re
from collections.abc import Mapping
from typing import Any

from seqkern.convert._shared import errors_in, hidden_size, is_instance, listing, to_array
from seqkern.recurrent import GRU, GRUStack, Level

# Pruning, weight normalisation, projections and quantisation all add names that begin like these.
_RECURRENT_NAMES = ("weight_ih", "weight_h", "bias_ih", "bias_hh", "parametrizations.")


def from_torch(source: Any, prefix: str = "") -> GRUStack:
    """Convert a PyTorch GRU, or its saved parameters.

    Parameters
    ----------
    source : torch.nn.Module or mapping
        An ``nn.GRU``, an ``nn.GRUCell``, a module that holds one, or a mapping of their parameter
        names to arrays: a state dict, or what ``np.load`` or safetensors' ``load_file`` returns.
        The weights are (3H, E) and (3H, H), and the biases (3H,).
    prefix : str
        What comes before the GRU's parameter names, such as ``"encoder.rnn"``.

    Returns
    -------
    GRUStack
        It computes what the module does in ``eval()`` mode, but reads 3-D input as (B, T, E)
        whatever ``batch_first`` says. Half precision becomes float32.

    Examples
    --------
    >>> sk.convert.from_torch({"weight_ih": np.ones((12, 2)), "weight_hh": np.ones((12, 4))})
    GRUStack([GRU(input_size=2, hidden_size=4, dtype=float64)])
    """
    if is_instance(source, "torch.nn", "Module"):
        source = source.state_dict()
    if not isinstance(source, Mapping):
        raise TypeError(
            f"source must be a PyTorch module or a mapping of names to arrays, not "
            f"{type(source).__name__}; load a file first, with torch.load, np.load or safetensors"
        )
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, not {prefix!r}")
    prefix = _find_prefix(source, prefix)
    names = {
        key.removeprefix(prefix)
        for key in map(str, source)
        if key.startswith(tuple(prefix + name for name in _RECURRENT_NAMES))
    }
    kinds = ["weight_ih", "weight_hh"]
    if any(name.startswith("bias") for name in names):
        kinds += ["bias_ih", "bias_hh"]
    levels = _suffixes(names)
    expected = {kind + suffix for level in levels for suffix in level for kind in kinds}
    if unknown := names - expected:
        raise ValueError(
            f"source has {listing(prefix + name for name in sorted(unknown))}, which a plain GRU "
            "does not; LSTM projections cannot be converted, and pruning or a parametrization "
            "must be made permanent first"
        )
    if missing := expected - names:
        raise ValueError(f"source lacks {listing(prefix + name for name in sorted(missing))}")

    def convert(suffix: str) -> GRU:
        keys = [prefix + kind + suffix for kind in kinds]
        weights = [to_array(source[key], key) for key in keys]
        hidden_size(weights[1], keys[1], gate_axis=0)
        with errors_in(f"{prefix}*{suffix}"):
            return GRU(*weights, reverse=suffix.endswith("_reverse"))

    layers: list[Level] = [
        (convert(level[0]), convert(level[1])) if len(level) == 2 else convert(level[0])
        for level in levels
    ]
    return GRUStack(layers)


def _find_prefix(source: Mapping[Any, Any], prefix: str) -> str:
    matches = (re.match(r"(.*?)(parametrizations\.)?weight_(ih|hh)", str(key)) for key in source)
    prefixes = sorted({match[1] for match in matches if match})
    for spelling in (prefix, prefix + "."):
        if spelling in prefixes:
            return spelling
    if prefixes:
        raise ValueError(
            f"source has no GRU under prefix={prefix!r}; "
            f"it has recurrent weights under {listing(prefixes)}"
        )
    raise ValueError(
        f"source has no GRU: no name holds 'weight_ih' or 'weight_hh'. Found {listing(source)}"
    )


def _suffixes(names: set[str]) -> list[list[str]]:
    """What follows ``weight_ih`` in each layer and direction. A cell's names have no suffix."""
    layers = sorted({int(match[1]) for name in names if (match := re.search(r"_l(\d+)", name))})
    if layers != list(range(len(layers))):
        raise ValueError(f"source lacks some layers; it has only those numbered {listing(layers)}")
    directions = ["", "_reverse"] if any("_reverse" in name for name in names) else [""]
    return [[f"_l{layer}{direction}" for direction in directions] for layer in layers] or [[""]]
