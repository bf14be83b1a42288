"""Keras's GRUs and LSTMs, whose matrices are the transposes of seqkern's."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from seqkern._core import read_flag
from seqkern._types import Activation
from seqkern.convert._shared import (
    BLOCKS,
    check_shape,
    identify_cell,
    listing,
    make_stack,
    read_batch_first,
    reset_first,
    to_array,
)
from seqkern.recurrent import GRU, LSTM, GRUStack, LSTMStack

# Keras 3's hard_sigmoid has slope 1/6. Keras 2's has slope 0.2, as seqkern's does.
_ACTIVATIONS: dict[str | None, Activation] = {
    None: "identity",
    "linear": "identity",
    "sigmoid": "sigmoid",
    "tanh": "tanh",
    "relu": "relu",
    "keras2_hard_sigmoid": "hard_sigmoid",
}
_HONOURED = {
    *("units", "use_bias", "go_backwards", "return_sequences", "stateful", "time_major"),
    *("activation", "recurrent_activation"),
}
_OWN_OPTION = {"GRU": "reset_after", "LSTM": "unit_forget_bias"}
# These govern training, speed or which results come back, never the states.
_IRRELEVANT = {
    *("name", "trainable", "dtype", "seed", "dropout", "recurrent_dropout", "activity_regularizer"),
    *("unroll", "implementation", "use_cudnn", "batch_input_shape"),
    *("return_state", "zero_output_for_mask"),
    *(
        f"{weight}_{role}"
        for weight in ("kernel", "recurrent", "bias")
        for role in ("initializer", "regularizer", "constraint")
    ),
}


def from_keras(
    source: Any, *, batch_first: bool | None = None, input_order: bool = False, **options: Any
) -> GRU | LSTM | GRUStack | LSTMStack:
    """Convert a Keras GRU or LSTM, or its weights.

    Parameters
    ----------
    source : keras.Layer or list of array_like
        A built ``GRU`` or ``LSTM``, its cell, an ``RNN`` of that cell, or a ``Bidirectional``. Or
        its ``get_weights()``: a kernel, a recurrent kernel and perhaps a bias, for each direction.
    batch_first : bool, optional
        Whether the result reads 3-D input as (B, T, E) or (T, B, E). If it is left out, the result
        of Keras 2's ``time_major=True`` refuses 3-D input, and any other reads (B, T, E).
    input_order : bool
        Accept a `go_backwards` layer that returns sequences. Keras gives their rows last to first,
        whereas seqkern's `y` is in input order.
    **options
        With a list, the layer's options by their Keras names, with Keras 3's defaults. A GRU with
        no bias needs `reset_after`, and arrays that could also be two stacked layers need
        ``merge_mode="concat"``. Keras 2's hard sigmoid is ``"keras2_hard_sigmoid"``. With a layer,
        only ``stateful=False``, by which you agree to pass each call's state to the next yourself.

    Returns
    -------
    GRU or LSTM, or a stack for a Bidirectional layer

    Examples
    --------
    >>> weights = [np.ones((2, 12)), np.ones((4, 12)), np.ones((2, 12))]
    >>> sk.convert.from_keras(weights, activation="relu")
    GRU(input_size=2, hidden_size=4, dtype=float64, activation='relu')
    """
    input_order = read_flag(input_order, "input_order")
    if isinstance(source, list | tuple):
        if len(source) in (4, 6):
            return _convert_two_sets(source, options, batch_first)
        weights, config = source, options
    else:
        if extra := options.keys() - {"stateful"}:
            raise TypeError(f"a layer carries its own options; drop {listing(sorted(extra))}")
        if _kind(source) == "Bidirectional":
            layers = source.forward_layer, source.backward_layer
            forward, backward = (_convert(*_read_layer(x, options), batch_first) for x in layers)
            return _pair(forward, backward, source.merge_mode)
        weights, config = _read_layer(source, options)
    layer = _convert(weights, config, batch_first)
    # Weights do not say whether their layer returned sequences.
    returns_sequences = read_flag(config.get("return_sequences", True), "return_sequences")
    if layer.reverse and returns_sequences and not input_order:
        raise ValueError(
            "with go_backwards=True, Keras returns each sequence's rows last to first, whereas "
            "seqkern's y is in input order; convert with input_order=True, and use "
            "sequence_reverse(y, offsets) where you need Keras's order"
        )
    return layer


def _package(layer: object) -> str:
    return type(layer).__module__.partition(".")[0]


def _kind(layer: object) -> str | None:
    """The name of one of Keras's own classes. A subclass may compute anything, so it has none."""
    return type(layer).__name__ if _package(layer) in ("keras", "tf_keras") else None


def _read_layer(layer: Any, options: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The weights and options of a layer in one direction."""
    cell = layer.cell if _kind(layer) in ("GRU", "LSTM", "RNN") else layer
    if _kind(cell) not in ("GRUCell", "LSTMCell"):
        parts = [f"{part.name}: {type(part).__name__}" for part in getattr(cell, "layers", ())]
        raise (ValueError if hasattr(cell, "get_weights") else TypeError)(
            "source must be one of Keras's own GRU, LSTM, GRUCell, LSTMCell or Bidirectional "
            f"layers, or its get_weights(), not {type(cell).__name__}"
            + (f"; pick one of its layers: {listing(parts)}" if parts else "")
        )
    if not cell.built:
        raise ValueError(f"layer {layer.name!r} is not built, so it has no weights")
    activations = {k: _activation_name(cell, k) for k in ("activation", "recurrent_activation")}
    config = cell.get_config() | layer.get_config() | activations | options
    config.pop("cell", None)
    return cell.get_weights(), config


def _activation_name(cell: Any, option: str) -> str:
    """A config will not do: in Keras 2, it gives a user's function called tanh as "tanh"."""
    keras, function = sys.modules[_package(cell)], getattr(cell, option)
    name: str = getattr(function, "__name__", "")
    if function is not getattr(keras.activations, name, None):
        raise ValueError(
            f"{option}={function!r} is not supported, since it is not in keras.activations; "
            "if one of those computes the same, convert get_weights() and give that one's name"
        )
    if name == "hard_sigmoid" and keras.__version__.startswith("2."):
        return "keras2_hard_sigmoid"
    return name


def _convert_two_sets(
    weights: Sequence[Any], options: dict[str, Any], batch_first: bool | None
) -> GRUStack | LSTMStack:
    has_merge_mode, merge_mode = "merge_mode" in options, options.pop("merge_mode", "concat")
    half = len(weights) // 2
    first = _convert(weights[:half], options, batch_first)
    second = _convert(weights[half:], options | {"go_backwards": True}, batch_first)
    if second.input_size == first.hidden_size:
        apart = f"convert source[:{half}] and source[{half}:] apart"
        if second.input_size != first.input_size:
            raise ValueError(f"source fits two stacked layers, not two directions; {apart}")
        if not has_merge_mode:
            raise ValueError(
                "source fits both a Bidirectional layer and two stacked layers; "
                f"for the first, pass merge_mode='concat', and for the second, {apart}"
            )
    return _pair(first, second, merge_mode)


def _pair(forward: GRU | LSTM, backward: GRU | LSTM, merge_mode: object) -> GRUStack | LSTMStack:
    if str(merge_mode) != "concat":
        raise ValueError(
            f"merge_mode={merge_mode!r} is not supported, only 'concat'; convert forward_layer "
            "and backward_layer apart, with input_order=True, and merge their results"
        )
    if forward.reverse:
        raise ValueError("go_backwards=True is not supported on a Bidirectional's forward layer")
    if type(forward) is not type(backward):
        raise ValueError("source has a GRU in one direction and an LSTM in the other")
    return make_stack([[forward, backward]])


def _activation(options: Mapping[str, Any], name: str, default: str) -> Activation:
    value = options.get(name, default)
    if not isinstance(value, str | None) or value not in _ACTIVATIONS:
        hint = "; Keras 3's hard sigmoid is another function" if "hard_sig" in str(value) else ""
        raise ValueError(f"{name}={value!r} is not supported, only {listing(_ACTIVATIONS)}{hint}")
    return _ACTIVATIONS[value]


def _convert(
    weights: Sequence[Any], options: Mapping[str, Any], batch_first: bool | None
) -> GRU | LSTM:
    if len(weights) not in (2, 3):
        raise ValueError(
            "source must be a kernel, a recurrent kernel and perhaps a bias, or two such sets; "
            f"found {len(weights)} arrays"
        )
    kernel, recurrent, *bias = (to_array(w, f"source[{i}]") for i, w in enumerate(weights))
    cell, hidden = identify_cell(recurrent, "recurrent_kernel", gate_axis=1)
    if unknown := options.keys() - _HONOURED - _IRRELEVANT - {_OWN_OPTION[cell]}:
        raise ValueError(f"unsupported options for a Keras {cell}: {listing(sorted(unknown))}")
    if read_flag(options.get("stateful", False), "stateful"):
        raise ValueError(
            f"stateful=True is not supported, since a seqkern {cell} keeps no state; "
            "convert with stateful=False, and pass each call's last state to the next"
        )
    columns = BLOCKS[cell] * hidden
    check_shape(kernel, "kernel", "E", columns)
    shown: dict[str, Any] = {"units": hidden, "use_bias": bool(bias)}
    arrays = [kernel.T, recurrent.T]
    if bias:
        if cell == "GRU":
            shown["reset_after"] = bias[0].ndim == 2
        check_shape(bias[0], "bias", *([2] if shown.get("reset_after") else []), columns)
        arrays += list(bias[0].reshape(-1, columns))
    for name, value in shown.items():
        if not np.array_equal(options.get(name, value), value):
            raise ValueError(f"{name}={options[name]!r}, but the weights show {name}={value}")

    time_major = read_flag(options.get("time_major", False), "time_major")
    settings: dict[str, Any] = {
        "gate_activation": _activation(options, "recurrent_activation", "sigmoid"),
        "activation": _activation(options, "activation", "tanh"),
        "reverse": read_flag(options.get("go_backwards", False), "go_backwards"),
        "batch_first": read_batch_first(batch_first, time_major),
    }
    if cell == "LSTM":
        return LSTM(*arrays, **settings)
    if not bias and "reset_after" not in options:
        raise ValueError(
            "a GRU's weights with no bias do not record reset_after; pass the layer's, which is "
            "True by default in Keras 3 and tf.keras 2, and False before them"
        )
    reset_after = options.get("reset_after", shown.get("reset_after"))
    return GRU(*map(reset_first, arrays), reset_after=reset_after, **settings)
