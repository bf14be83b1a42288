"""Converts Keras's recurrent and dense layers: live ones, lists of weights, and those in files."""

import os
import sys
from collections.abc import Collection, Sequence
from typing import Any

from seqkern._adapter_api import read_flag
from seqkern.convert._keras_saved import from_file
from seqkern.convert._keras_weights import in_order, make_dense, role_of
from seqkern.convert._keras_wrappers import (
    ACTIVATION_OPTIONS,
    Choices,
    Parts,
    both_ways,
    dense_layer,
    one_way,
    versioned,
)
from seqkern.convert._shared import errors_in, listing, to_array


def from_keras(
    source: Any,
    *,
    batch_first: bool | None = None,
    input_order: bool = False,
    layers: Collection[str] | None = None,
    without_activation: Collection[str] = (),
    **options: Any,
) -> Any:
    """Convert a Keras GRU, LSTM or dense layer, its weights, or all such layers in a file.

    Parameters
    ----------
    source : path, keras.Layer or list of array_like
        An ``.h5``, ``.keras`` or ``.weights.h5`` file of Keras 2 or 3, which needs ``h5py`` but not
        Keras. Or a built ``GRU`` or ``LSTM``, its cell, an ``RNN`` of such cells, a
        ``Bidirectional``, or a ``Dense``, perhaps in ``TimeDistributed``. Or ``get_weights()`` of
        one of those, or of a ``CuDNNGRU`` or ``CuDNNLSTM``.
    batch_first : bool, optional
        Whether the result reads 3-D input as (B, T, E) or (T, B, E). If it is left out, the result
        of Keras 2's ``time_major=True`` refuses 3-D input, and any other reads (B, T, E).
    input_order : bool
        Accept a `go_backwards` layer that returns sequences. Keras gives their rows last to first,
        whereas seqkern's `y` is in input order.
    layers : list of str, optional
        Convert only these layers of a file. An ``Embedding`` that is named here gives its table.
    without_activation : list of str
        Dense layers whose activation you will apply yourself, such as a last softmax.
    **options
        With a list or a file of weights alone, the layers' options by their Keras names, with Keras
        3's defaults. Those that the arrays leave in doubt are asked for. For a file, each may be a
        dict by layer name. A hard sigmoid is ``"keras2_hard_sigmoid"`` or
        ``"keras3_hard_sigmoid"``. With a layer or a whole model's file, only ``stateful=False``, by
        which you agree to pass each call's state to the next, and ``merge_mode="concat"``, by which
        you agree to merge the two directions yourself.

    Returns
    -------
    GRU, LSTM or Dense, or a stack for a Bidirectional layer or stacked cells
        Stacked cells that differ in kind or size give a list of layers, to be run in turn. For a
        file, a dict by layer name; a nested model's are ``"model/layer"``. Keras 3's hard sigmoid
        becomes seqkern's, with the weights before it scaled by 5/6.

    Examples
    --------
    >>> weights = [np.ones((2, 12)), np.ones((4, 12)), np.ones((2, 12))]
    >>> sk.convert.from_keras(weights, activation="relu")
    GRU(input_size=2, hidden_size=4, dtype=float64, activation='relu')
    """
    for name, names in ("layers", layers), ("without_activation", without_activation):
        if isinstance(names, str | bool):
            raise TypeError(f"{name} must be a list of layer names, not {names!r}")
    input_order = read_flag(input_order, "input_order")
    choices = Choices(batch_first, input_order, list(without_activation), options)
    if isinstance(source, str | os.PathLike):
        with errors_in(os.fspath(source)):
            return from_file(source, layers, choices)
    if layers is not None:
        raise TypeError("layers chooses among the layers of a file, but source is not a path")
    if isinstance(source, list | tuple):
        return _from_list(source, choices)
    choices.refuse_options()
    return _from_layer(source, choices)


def _from_list(weights: Sequence[Any], choices: Choices) -> Any:
    """Convert a get_weights() list, whose length and shapes show the kind of layer."""
    options = choices.options
    if len(weights) == 1 or (len(weights) == 2 and to_array(weights[1], "source[1]").ndim == 1):
        return make_dense(weights, options)
    if len(weights) not in (4, 6):
        return one_way([Parts(weights, options)], choices)
    half = len(weights) // 2
    shared = {key: value for key, value in options.items() if key != "merge_mode"}
    sides = Parts(weights[:half], shared), Parts(weights[half:], shared | {"go_backwards": True})
    first, second = (choices.cell(side) for side in sides)
    if second.input_size == first.hidden_size:
        apart = f"convert source[:{half}] and source[{half}:] apart"
        if second.input_size != first.input_size:
            raise ValueError(f"source fits two stacked layers, not two directions; {apart}")
        if "merge_mode" not in options:
            raise ValueError(
                "source fits both a Bidirectional layer and two stacked layers; "
                f"for the first, pass merge_mode='concat', and for the second, {apart}"
            )
    return both_ways([[first], [second]], "concat", choices)


def _from_layer(layer: Any, choices: Choices) -> Any:
    """Convert a live Keras layer or cell."""
    name = getattr(layer, "name", "")
    while _kind(layer) == "TimeDistributed":
        layer = layer.layer
    if _kind(layer) == "Dense":
        return dense_layer(_read_weights(layer, layer, ["activation"]), name, choices)
    if _kind(layer) == "Bidirectional":
        sides = map(_read_cells, (layer.forward_layer, layer.backward_layer))
        cells = [list(map(choices.cell, side)) for side in sides]
        return both_ways(cells, layer.merge_mode, choices)
    return one_way(_read_cells(layer), choices)


def _package(layer: object) -> str:
    return type(layer).__module__.partition(".")[0]


def _kind(layer: object) -> str | None:
    """Get a layer's class name if Keras defines it, or None: a subclass may compute anything."""
    return type(layer).__name__ if _package(layer) in ("keras", "tf_keras") else None


def _read_cells(layer: Any) -> list[Parts]:
    """Read the weights and options of each cell in a recurrent layer."""
    inner = layer.cell if _kind(layer) in ("GRU", "LSTM", "RNN") else layer
    cells = inner.cells if _kind(inner) == "StackedRNNCells" else [inner]
    for cell in (each for each in cells if _kind(each) not in ("GRUCell", "LSTMCell")):
        parts = [f"{part.name}: {type(part).__name__}" for part in getattr(cell, "layers", ())]
        origin = "" if _kind(cell) else f" of {type(cell).__module__}"
        raise (ValueError if hasattr(cell, "get_weights") else TypeError)(
            "source must be a file, one of Keras's own GRU, LSTM, GRUCell, LSTMCell, Bidirectional "
            f"or Dense layers, or its get_weights(), not {type(cell).__name__}{origin}"
            + (f"; pick one of its layers: {listing(parts)}" if parts else "")
        )
    return [_read_weights(layer, cell, ACTIVATION_OPTIONS) for cell in cells]


def _read_weights(layer: Any, owner: Any, activations: Sequence[str]) -> Parts:
    """Read the weights of `owner`, which is `layer` or its cell, and the options of both."""
    if not owner.built:
        raise ValueError(f"layer {layer.name!r} is not built, so it has no weights")
    config = owner.get_config() | layer.get_config()
    config |= {option: _activation_name(owner, option) for option in activations}
    config = {key: value for key, value in config.items() if key not in ("cell", "cells")}
    roles = [role_of(weight.name)[0] for weight in owner.weights]
    return Parts(in_order(dict(zip(roles, owner.get_weights(), strict=True))), config)


def _activation_name(owner: Any, option: str) -> Any:
    """Name an activation by its function, or describe it if Keras does not define it.

    The config cannot be trusted: Keras 2 records a user's function called tanh as "tanh".
    """
    keras, function = sys.modules[_package(owner)], getattr(owner, option)
    name: str = getattr(function, "__name__", "")
    if function is not getattr(keras.activations, name, None):
        return f"{function!r}, which is not in keras.activations"
    return versioned(name, int(keras.__version__.partition(".")[0]))
