"""Converts PyTorch's GRUs, LSTMs and linear layers, whose layout is seqkern's own."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from seqkern.convert._paddle_state import is_paddle_state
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

# Captures a parameter's kind, layer number and direction. A cell's parameters have only a kind.
_PARAMETER = re.compile(r"(weight_(?:ih|hh|hr)|bias_(?:ih|hh))(?:_l(0|[1-9][0-9]*)(_reverse)?)?")
# Each matches a name in one kind of layer, and captures its prefix.
_RECURRENT = re.compile(r"(.*?)(parametrizations\.)?weight_(ih|hh)")
_LINEAR = re.compile(r"(.*?)(?<![^.])(parametrizations\.)?weight(_orig$|_[gv]$|\.original|$)")
_QUANTISED = re.compile(r"(.*?)(_all_weight_values|_packed_params|_packed_weight)")
_KINDS = {"recurrent weights": _RECURRENT, "other weights": _LINEAR, "quantised ones": _QUANTISED}
# Levels of dicts to search for the parameters, as in checkpoint["model"]["state_dict"].
_MOST_LEVELS = 3
# What DataParallel and torch.compile put into the names of a model's parameters.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")


def from_torch(source: Any, prefix: str = "", *, batch_first: bool | None = None) -> Any:
    """Convert a PyTorch GRU, LSTM or linear layer, or its saved parameters.

    Parameters
    ----------
    source : torch.nn.Module or mapping
        An ``nn.GRU``, ``nn.LSTM``, one of their cells or an ``nn.Linear``; a module that holds one;
        or a mapping of their parameter names to arrays: a state dict, a training checkpoint that
        holds one, or what ``np.load`` or safetensors' ``load_file`` returns.
    prefix : str
        What comes before the layer's parameter names, such as ``"encoder.rnn"``. The ``module.``
        of ``DataParallel`` and the ``_orig_mod.`` of ``torch.compile`` may be left out.
    batch_first : bool, optional
        Whether the result reads 3-D input as (B, T, E) or (T, B, E). If it is left out, the result
        of a time-major module refuses 3-D input, and any other reads (B, T, E).

    Returns
    -------
    GRUStack, LSTMStack or Dense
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
    parameters, prefix, is_recurrent = _find_layer(parameters, prefix)
    if not is_recurrent:
        return _linear(parameters, prefix, _plain_layer(source, prefix) if is_module else None)
    kinds, levels = _find_levels(parameters, prefix)
    time_major = is_module and not getattr(_plain_layer(source, prefix), "batch_first", True)
    batch_first = read_batch_first(batch_first, time_major)

    def convert(suffix: str) -> GRU | LSTM:
        keys = {kind: prefix + kind + suffix for kind in kinds}
        weights: dict[str, Any] = {k: to_array(parameters[key], key) for k, key in keys.items()}
        options = {"reverse": "_reverse" in suffix, "batch_first": batch_first}
        with errors_in(f"{prefix}*{suffix}"):
            return torch_layout_layer(weights, keys["weight_hh"], **options)

    return make_stack([list(map(convert, level)) for level in levels])


def _mappings(source: Mapping[Any, Any], place: str, level: int) -> Iterator[tuple[str, Any]]:
    """Yield the mappings inside a checkpoint, each after the expression that gives it."""
    # Other kinds of mapping may read a whole array for each value that is looked at.
    if isinstance(source, dict) and level < _MOST_LEVELS:
        for key, value in source.items():
            if isinstance(value, Mapping):
                yield f"{place}[{key!r}]", value
                yield from _mappings(value, f"{place}[{key!r}]", level + 1)


def _prefixes(source: Mapping[Any, Any], pattern: re.Pattern[str]) -> set[str]:
    return {match[1] for key in source if (match := pattern.match(str(key)))}


def _spellings_of(prefix: str, prefixes: set[str]) -> list[str]:
    """Find the `prefixes` that the caller's may mean, allowing for a last dot and _WRAPPERS."""
    for spelling in (prefix, prefix + "."):
        if spelling in prefixes:
            return [spelling]
    return [each for each in sorted(prefixes) if _WRAPPERS.sub("", each) in (prefix, prefix + ".")]


def _find_layer(source: Mapping[Any, Any], prefix: str) -> tuple[Mapping[Any, Any], str, bool]:
    """Find a layer: its mapping, its prefix as spelled there, and whether it is recurrent."""
    places = {"source": source, **dict(_mappings(source, "source", 0))}
    for pattern in (_QUANTISED, _RECURRENT, _LINEAR):
        found = [
            (place, spelling)
            for place, mapping in places.items()
            for spelling in _spellings_of(prefix, _prefixes(mapping, pattern))
        ]
        if found and pattern is _QUANTISED:
            raise ValueError(
                f"the layer under prefix={prefix!r} is quantised; convert the float model that it "
                "was made from, and use with_precision('int8')"
            )
        if any(is_paddle_state(places[place]) for place, _ in found):
            raise ValueError("source is Paddle's, whose layouts differ; use from_paddle_state")
        if len(found) > 1:
            choices = " or ".join(f"{place} with prefix={each!r}" for place, each in found)
            raise ValueError(f"source has that layer more than once; pass {choices}")
        if found:
            return places[found[0][0]], found[0][1], pattern is _RECURRENT
    hints = [
        f"{kind} under {listing(sorted(prefixes))}"
        for kind, pattern in _KINDS.items()
        if (prefixes := set().union(*(_prefixes(each, pattern) for each in places.values())))
    ]
    raise ValueError(
        f"source has no GRU, LSTM or linear layer under prefix={prefix!r}; it has "
        + ("; ".join(hints) or f"no weights at all, only {listing(source)}")
    )


def _find_levels(source: Mapping[Any, Any], prefix: str) -> tuple[list[str], list[list[str]]]:
    """List the kinds of parameter, and their suffixes for each layer and direction."""
    names = _names_under(source, prefix)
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
    _check_names(names, expected, prefix)
    return kinds, levels


def _names_under(source: Mapping[Any, Any], prefix: str) -> set[str]:
    return {k.removeprefix(prefix) for k in source if isinstance(k, str) and k.startswith(prefix)}


def _check_names(names: set[str], expected: set[str], prefix: str) -> None:
    if unknown := names - expected:
        raise ValueError(
            f"source has {listing(prefix + name for name in sorted(unknown))}, which a plain layer "
            "does not. Make pruning or a parametrization permanent first; if these play no "
            "part in the layer, pass a mapping without them"
        )
    if missing := expected - names:
        raise ValueError(f"source lacks {listing(prefix + name for name in sorted(missing))}")


def _linear(source: Mapping[Any, Any], prefix: str, module: Any) -> Dense:
    if module is not None and not is_instance(module, "torch.nn", "Linear"):
        raise ValueError(f"{type(module).__name__} is no GRU, LSTM or Linear")
    names = _names_under(source, prefix)
    _check_names(names, {"weight"} | names & {"bias"}, prefix)
    weights: dict[str, Any] = {k: to_array(source[prefix + k], prefix + k) for k in names}
    shapes = [weights[name].shape for name in sorted(names)]
    if shapes[1:] and shapes[1][:1] != shapes[0] == shapes[1][1:]:
        raise ValueError(f"{prefix}weight is (in, out), as in Paddle; use from_paddle_state")
    with errors_in(f"{prefix}*"):
        return Dense(**weights)


def _plain_layer(model: Any, prefix: str) -> Any:
    """Get the module under `prefix`. Refuse one whose own code or hooks may change its result."""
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
    """True if a layer's class gets this method from PyTorch or seqkern."""
    owner = next(cls for cls in type(layer).__mro__ if method in vars(cls))
    return f"{owner.__module__}.".startswith(("torch.nn.modules.", "seqkern.torch."))
