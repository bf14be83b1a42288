"""Keras's GRUs: transposed matrices, with column blocks update, reset, candidate."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from seqkern._core import read_flag
from seqkern._types import Activation
from seqkern.convert._shared import check_shape, hidden_size, listing, reset_first, to_array
from seqkern.recurrent import GRU, GRUStack

_ACTIVATIONS: dict[str | None, Activation] = {
    None: "identity",
    "linear": "identity",
    "sigmoid": "sigmoid",
    "tanh": "tanh",
    "relu": "relu",
}
_HONOURED = {
    *("units", "use_bias", "reset_after", "go_backwards", "stateful"),
    *("activation", "recurrent_activation"),
}
# These govern training, speed or which results come back, never the states.
_IRRELEVANT = {
    *("name", "trainable", "dtype", "seed", "dropout", "recurrent_dropout", "activity_regularizer"),
    *("unroll", "implementation", "use_cudnn", "time_major", "batch_input_shape"),
    *("return_sequences", "return_state", "zero_output_for_mask"),
    *(
        f"{weight}_{role}"
        for weight in ("kernel", "recurrent", "bias")
        for role in ("initializer", "regularizer", "constraint")
    ),
}


def from_keras(source: Any, **options: Any) -> GRU | GRUStack:
    """Convert a Keras GRU, or its weights.

    Parameters
    ----------
    source : keras.Layer or list of array_like
        A built ``GRU``, ``GRUCell``, ``RNN(GRUCell)`` or ``Bidirectional`` layer, or its
        ``get_weights()``: an (E, 3H) kernel, an (H, 3H) recurrent kernel and perhaps a (3H,) or
        (2, 3H) bias, for each direction.
    **options
        With a list, the layer's options by their Keras names, with Keras 3's defaults; a bias's
        shape settles `reset_after`. With a layer, only ``stateful=False``, by which you agree to
        pass each call's `h` to the next yourself.

    Returns
    -------
    GRU, or GRUStack for a Bidirectional layer
        With `go_backwards`, `y` is in input order, whereas Keras returns it reversed.

    Examples
    --------
    >>> sk.convert.from_keras([np.ones((2, 12)), np.ones((4, 12))], go_backwards=True)
    GRU(input_size=2, hidden_size=4, dtype=float64, reverse=True)
    """
    if isinstance(source, list | tuple):
        if len(source) not in (4, 6):
            return _convert(source, options)
        merge_mode = options.pop("merge_mode", "concat")
        half = len(source) // 2
        forward = _convert(source[:half], options)
        return _pair(forward, _convert(source[half:], options | {"go_backwards": True}), merge_mode)
    if extra := options.keys() - {"stateful"}:
        raise TypeError(f"a layer carries its own options; drop {listing(sorted(extra))}")
    if _kind(source) == "Bidirectional":
        layers = source.forward_layer, source.backward_layer
        forward, backward = (_convert_layer(layer, options) for layer in layers)
        return _pair(forward, backward, source.merge_mode)
    return _convert_layer(source, options)


def _kind(layer: object) -> str | None:
    """The name of one of Keras's own classes. A subclass may compute anything, so it has none."""
    package = type(layer).__module__.partition(".")[0]
    return type(layer).__name__ if package in ("keras", "tf_keras") else None


def _convert_layer(layer: Any, options: Mapping[str, Any]) -> GRU:
    cell = layer.cell if _kind(layer) in ("GRU", "RNN") else layer
    if _kind(cell) != "GRUCell":
        parts = [f"{part.name}: {type(part).__name__}" for part in getattr(cell, "layers", ())]
        raise (ValueError if hasattr(cell, "get_weights") else TypeError)(
            "source must be one of Keras's own GRU, GRUCell or Bidirectional layers, or its "
            f"get_weights(), not {type(cell).__name__}"
            + (f"; pick one of its layers: {listing(parts)}" if parts else "")
        )
    if not cell.built:
        raise ValueError(f"layer {layer.name!r} is not built, so it has no weights")
    config = cell.get_config() | layer.get_config() | options
    config.pop("cell", None)
    return _convert(cell.get_weights(), config)


def _pair(forward: GRU, backward: GRU, merge_mode: object) -> GRUStack:
    if str(merge_mode) != "concat":
        raise ValueError(
            f"merge_mode={merge_mode!r} is not supported, only 'concat'; "
            "convert forward_layer and backward_layer apart, and merge their results"
        )
    if forward.reverse:
        raise ValueError("go_backwards=True is not supported on a Bidirectional's forward layer")
    return GRUStack([(forward, backward)])


def _activation(options: Mapping[str, Any], name: str, default: str) -> Activation:
    value = options.get(name, default)
    if not isinstance(value, str | None) or value not in _ACTIVATIONS:
        raise ValueError(f"{name}={value!r} is not supported, only {listing(_ACTIVATIONS)}")
    return _ACTIVATIONS[value]


def _convert(weights: Sequence[Any], options: Mapping[str, Any]) -> GRU:
    if unknown := options.keys() - _HONOURED - _IRRELEVANT:
        raise ValueError(f"unsupported options for a Keras GRU: {listing(sorted(unknown))}")
    if read_flag(options.get("stateful", False), "stateful"):
        raise ValueError(
            "stateful=True is not supported, since a seqkern GRU keeps no state; "
            "convert with stateful=False, and pass each call's h as the next one's h0"
        )
    if len(weights) not in (2, 3):
        raise ValueError(
            "source must be a kernel, a recurrent kernel and perhaps a bias, or two such sets; "
            f"found {len(weights)} arrays"
        )
    kernel, recurrent, *bias = (to_array(w, f"source[{i}]") for i, w in enumerate(weights))
    hidden = hidden_size(recurrent, "recurrent_kernel", gate_axis=1)
    check_shape(kernel, "kernel", "E", 3 * hidden)
    shown: dict[str, Any] = {"units": hidden, "use_bias": bool(bias)}
    biases = []
    if bias:
        shown["reset_after"] = bias[0].ndim == 2
        check_shape(bias[0], "bias", *([2] if shown["reset_after"] else []), 3 * hidden)
        biases = list(bias[0].reshape(-1, 3 * hidden))
    for name, value in shown.items():
        if not np.array_equal(options.get(name, value), value):
            raise ValueError(f"{name}={options[name]!r}, but the weights show {name}={value}")
    return GRU(
        *map(reset_first, [kernel.T, recurrent.T, *biases]),
        reset_after=options.get("reset_after", shown.get("reset_after", True)),
        gate_activation=_activation(options, "recurrent_activation", "sigmoid"),
        activation=_activation(options, "activation", "tanh"),
        reverse=read_flag(options.get("go_backwards", False), "go_backwards"),
    )
