"""Converts one Keras layer from its arrays and options. Keras's matrices are ours, transposed."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from seqkern._adapter_api import CELLS, Activation, Array, read_flag
from seqkern.convert._shared import (
    check_shape,
    identify_cell,
    listing,
    read_batch_first,
    reset_first,
    to_array,
)
from seqkern.dense import Dense
from seqkern.recurrent import GRU, LSTM

# For each of Keras's activations: seqkern's, and a factor by which to scale the weights before it.
# Keras 3's hard sigmoid has slope 1/6, where Keras 2's and seqkern's have 0.2.
_ACTIVATIONS: dict[str | None, tuple[Activation, float]] = {
    None: ("identity", 1),
    "linear": ("identity", 1),
    "sigmoid": ("sigmoid", 1),
    "tanh": ("tanh", 1),
    "relu": ("relu", 1),
    "keras2_hard_sigmoid": ("hard_sigmoid", 1),
    "keras3_hard_sigmoid": ("hard_sigmoid", 5 / 6),
}
_ROLES = "kernel", "recurrent_kernel", "bias"
_CANDIDATE_BLOCK = 2  # in both cells; the other blocks are gates
_WHICH_GATES = (
    "pass recurrent_activation='sigmoid', the default in Keras 3 and tf.keras 2, or "
    "recurrent_activation='keras2_hard_sigmoid', the default before them"
)
_RECURRENT_OPTIONS = {"go_backwards", "return_sequences", "stateful", "time_major"}
_RECURRENT_OPTIONS |= {"units", "use_bias", "activation", "recurrent_activation"}
_HONOURED = {
    "GRU": {*_RECURRENT_OPTIONS, "reset_after"},
    "LSTM": {*_RECURRENT_OPTIONS, "unit_forget_bias"},
    # A .keras file has the low-rank update merged in. Elsewhere it shows as further arrays.
    "Dense": {"units", "use_bias", "activation", "quantization_config", "lora_rank", "lora_alpha"},
}
# These govern training, speed or which results come back, never the states.
_IRRELEVANT = {
    *("name", "trainable", "dtype", "seed", "dropout", "recurrent_dropout", "activity_regularizer"),
    *("unroll", "implementation", "use_cudnn", "batch_input_shape", "enable_caching_device"),
    *("return_state", "zero_output_for_mask"),
    *(
        f"{weight}_{role}"
        for weight in ("kernel", "recurrent", "bias")
        for role in ("initializer", "regularizer", "constraint")
    ),
}


def role_of(name: str) -> tuple[str, list[str]]:
    """Split a weight's name, such as "dense/kernel_1:0", into "kernel" and ["1"].

    TensorFlow 1 adds that number to a role that repeats in one scope. Without one, the list is
    empty.
    """
    role, *copy = re.split(r"_(?=\d+$)", name.rpartition("/")[2].partition(":")[0])
    return role, copy


def in_order(weights: Mapping[str, Any]) -> list[Any]:
    """List a layer's weights by their roles."""
    if others := weights.keys() - _ROLES:
        raise ValueError(
            f"it has the weights {listing(sorted(others))}, which a plain layer lacks; if it is "
            "quantised or has a low-rank update, convert the float layer, with the update merged"
        )
    return [weights[role] for role in _ROLES if role in weights]


def takes_option(kind: str, name: str) -> bool:
    return name in _HONOURED[kind] | _IRRELEVANT


def is_supported(activation: object) -> bool:
    return isinstance(activation, str | None) and activation in _ACTIVATIONS


def make_dense(weights: Sequence[Any], options: Mapping[str, Any]) -> Dense:
    _check_names(options, "Dense")
    if options.get("quantization_config") or "_from_" in str(options.get("dtype")):
        raise ValueError("it is quantised; convert the float layer, and use with_precision('int8')")
    if len(weights) not in (1, 2):
        raise ValueError(f"a Dense has a kernel and perhaps a bias; found {len(weights)} arrays")
    kernel, *bias = _arrays(weights)
    check_shape(kernel, "kernel", "in", "out")
    _check_against_weights(options, units=kernel.shape[1], use_bias=bool(bias))
    if "activation" not in options:
        raise ValueError(
            "a Dense layer's weights do not record its activation; pass activation=, "
            "which is None if the layer has none"
        )
    activation, factor = _activation(options, "activation", "linear")
    return Dense(*(_scaled(each.T, [factor]) for each in (kernel, *bias)), activation=activation)


def make_cell(
    weights: Sequence[Any], options: Mapping[str, Any], batch_first: bool | None
) -> GRU | LSTM:
    """Make a GRU or LSTM from a kernel, a recurrent kernel and perhaps a bias."""
    if len(weights) not in (2, 3):
        raise ValueError(
            "source must be a kernel, a recurrent kernel and perhaps a bias, or two such sets; "
            f"found {len(weights)} arrays"
        )
    kernel, recurrent, *bias = _arrays(weights)
    cell, hidden = identify_cell(recurrent, "recurrent_kernel", gate_axis=1)
    _check_names(options, cell)
    if read_flag(options.get("stateful", False), "stateful"):
        raise ValueError(
            f"stateful=True is not supported, since a seqkern {cell} keeps no state; "
            "convert with stateful=False, and pass each call's last state to the next"
        )
    blocks, columns = CELLS[cell].blocks, CELLS[cell].blocks * hidden
    check_shape(kernel, "kernel", "E", columns)
    if is_cudnn := bias and bias[0].shape == (2 * columns,):
        # A CuDNNGRU or CuDNNLSTM: each block's memory holds an (H, E) or (H, H) matrix.
        arrays = [
            np.vstack([block.reshape(hidden, -1) for block in np.hsplit(matrix, blocks)])
            for matrix in (kernel, recurrent)
        ]
    else:
        arrays = [kernel.T, recurrent.T]
        if bias:
            two_biases = cell == "GRU" and bias[0].ndim == 2
            check_shape(bias[0], "bias", *[2] * two_biases, columns)
    arrays += list(bias[0].reshape(-1, columns)) if bias else []
    _check_against_weights(options, units=hidden, use_bias=bool(bias))

    gate_activation, gate_factor = _activation(options, "recurrent_activation", "sigmoid")
    activation, factor = _activation(options, "activation", "tanh")
    factors = [factor if block == _CANDIDATE_BLOCK else gate_factor for block in range(blocks)]
    arrays = [_scaled(array, factors) for array in arrays]
    time_major = read_flag(options.get("time_major", False), "time_major")
    settings: dict[str, Any] = {
        "gate_activation": gate_activation,
        "activation": activation,
        "reverse": read_flag(options.get("go_backwards", False), "go_backwards"),
        "batch_first": read_batch_first(batch_first, time_major),
    }
    if cell == "GRU":
        reset_after = _reset_after(options, biases=len(arrays) - 2)
        return GRU(*map(reset_first, arrays), reset_after=reset_after, **settings)
    if "recurrent_activation" not in options and not is_cudnn:
        raise ValueError(f"an LSTM's weights do not record its gates; {_WHICH_GATES}")
    if factor != 1:  # it also acts on the cell state, where no weight can take the factor
        raise ValueError("activation='hard_sigmoid' of Keras 3 is not supported in an LSTM")
    return LSTM(*arrays, **settings)


def _reset_after(options: Mapping[str, Any], biases: int) -> bool:
    """Decide a GRU's reset_after from its number of bias vectors, or else from the options."""
    if biases:
        _check_against_weights(options, reset_after=biases == 2)
    elif "reset_after" not in options:
        raise ValueError(
            "a GRU's weights with no bias do not record reset_after; pass the layer's, which is "
            "True by default in Keras 3 and tf.keras 2, and False before them"
        )
    reset_after = read_flag(options.get("reset_after", biases == 2), "reset_after")
    if not reset_after and "recurrent_activation" not in options:
        raise ValueError(
            "a GRU with reset_after=False may be an old one, whose gates are hard sigmoids; "
            + _WHICH_GATES
        )
    return reset_after


def _arrays(weights: Sequence[Any]) -> list[Array]:
    return [to_array(each, f"source[{i}]") for i, each in enumerate(weights)]


def _check_names(options: Mapping[str, Any], kind: str) -> None:
    if unknown := options.keys() - _HONOURED[kind] - _IRRELEVANT:
        raise ValueError(f"unsupported options for a Keras {kind}: {listing(sorted(unknown))}")


def _check_against_weights(options: Mapping[str, Any], **shown: int) -> None:
    """Refuse any option that contradicts the value that the weights show."""
    for name, value in shown.items():
        if not np.array_equal(options.get(name, value), value):
            raise ValueError(f"{name}={options[name]!r}, but the weights show {name}={value}")


def _activation(options: Mapping[str, Any], name: str, default: str) -> tuple[Activation, float]:
    value = options.get(name, default)
    if not is_supported(value):
        hint = "; Keras 3 changed its hard sigmoid, so say which" * ("hard_sig" in str(value))
        raise ValueError(f"{name}={value!r} is not supported, only {listing(_ACTIVATIONS)}{hint}")
    return _ACTIVATIONS[value]


def _scaled(array: Array, factors: Sequence[float]) -> Array:
    """Multiply each block of rows by its factor."""
    if set(factors) == {1}:
        return array
    by_row = np.repeat(factors, len(array) // len(factors))
    scaled: Array = (array.T * by_row).T
    return scaled.astype(np.float32) if np.can_cast(array.dtype, np.float32) else scaled
