"""Keras's recurrent and dense layers: live ones, lists of their weights, and those in files."""

import os
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from seqkern._core import read_flag
from seqkern.convert._keras_weights import is_supported, make_cell, make_dense
from seqkern.convert._shared import errors_in, listing, make_stack, to_array
from seqkern.dense import Dense
from seqkern.recurrent import GRU, LSTM, GRUStack, LSTMStack

if TYPE_CHECKING:
    from seqkern.convert._keras_files import SavedLayer

_ACTIVATION_OPTIONS = "activation", "recurrent_activation"
_SAVED_CELLS = "GRU", "LSTM", "CuDNNGRU", "CuDNNLSTM", "GRUCell", "LSTMCell"
# Those that cannot be converted are here too, so that none is left out of a file unremarked.
_SAVED_RECURRENT = *_SAVED_CELLS, "RNN", "SimpleRNN", "Bidirectional"


class _Parts(NamedTuple):
    """A dense layer, or a recurrent one in one direction."""

    weights: Sequence[Any]
    config: dict[str, Any]


class _Choices(NamedTuple):
    """The caller's arguments."""

    batch_first: bool | None
    input_order: bool
    without_activation: Collection[str]
    options: dict[str, Any]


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
        An ``.h5`` or ``.keras`` file of Keras 2 or 3, which needs the ``h5py`` package but not
        Keras. Or a built ``GRU`` or ``LSTM``, its cell, an ``RNN`` of that cell, a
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
        With a list, the layer's options by their Keras names, with Keras 3's defaults. Those that
        the arrays leave in doubt are asked for. A hard sigmoid is ``"keras2_hard_sigmoid"`` or
        ``"keras3_hard_sigmoid"``. With a layer or file, only ``stateful=False``, by which you agree
        to pass each call's state to the next, and ``merge_mode="concat"``, by which you agree to
        merge the two directions yourself.

    Returns
    -------
    GRU, LSTM or Dense, or a stack for a Bidirectional layer
        For a file, a dict of them by layer name; a nested model's are ``"model/layer"``. Keras 3's
        hard sigmoid becomes seqkern's, with the weights before it scaled by 5/6.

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
    choices = _Choices(batch_first, input_order, list(without_activation), options)
    is_file = isinstance(source, str | os.PathLike)
    if layers is not None and not is_file:
        raise TypeError("layers chooses among the layers of a file, but source is not a path")
    if isinstance(source, list | tuple):
        return _from_list(source, choices)
    if extra := options.keys() - {"stateful", "merge_mode"}:
        raise TypeError(f"a layer carries its own options; drop {listing(sorted(extra))}")
    if is_file:
        with errors_in(os.fspath(source)):
            return _from_file(Path(source), layers, choices)
    return _from_layer(source, choices)


def _dense(parts: _Parts, name: str, choices: _Choices) -> Dense:
    config = parts.config
    if name in choices.without_activation:
        config = config | {"activation": None}
    elif not is_supported(activation := config.get("activation")):
        raise ValueError(
            f"activation={activation!r} is not supported; to apply it yourself, "
            f"pass without_activation={[*choices.without_activation, name]}"
        )
    return make_dense(parts.weights, config)


def _cell(parts: _Parts, choices: _Choices) -> GRU | LSTM:
    stateful = {key: value for key, value in choices.options.items() if key == "stateful"}
    return make_cell(parts.weights, parts.config | stateful, choices.batch_first)


def _one_direction(parts: _Parts, choices: _Choices) -> GRU | LSTM:
    layer = _cell(parts, choices)
    # Weights do not say whether their layer returned sequences.
    returns_sequences = read_flag(parts.config.get("return_sequences", True), "return_sequences")
    if layer.reverse and returns_sequences and not choices.input_order:
        raise ValueError(
            "with go_backwards=True, Keras returns each sequence's rows last to first, whereas "
            "seqkern's y is in input order; convert with input_order=True, and use "
            "sequence_reverse(y, offsets) where you need Keras's order"
        )
    return layer


def _both_directions(
    sides: Sequence[GRU | LSTM], merge_mode: object, choices: _Choices
) -> GRUStack | LSTMStack:
    if str(merge_mode := choices.options.get("merge_mode", merge_mode)) != "concat":
        raise ValueError(
            f"merge_mode={merge_mode!r} is not supported; convert with merge_mode='concat', "
            "and merge the two halves of y yourself"
        )
    if sides[0].reverse:
        raise ValueError("go_backwards=True is not supported on a Bidirectional's forward layer")
    if type(sides[0]) is not type(sides[1]):
        raise ValueError("source has a GRU in one direction and an LSTM in the other")
    return make_stack([sides])


def _from_list(weights: Sequence[Any], choices: _Choices) -> Any:
    options = choices.options
    if len(weights) == 1 or (len(weights) == 2 and to_array(weights[1], "source[1]").ndim == 1):
        return make_dense(weights, options)
    if len(weights) not in (4, 6):
        return _one_direction(_Parts(weights, options), choices)
    half = len(weights) // 2
    shared = {key: value for key, value in options.items() if key != "merge_mode"}
    first = _cell(_Parts(weights[:half], shared), choices)
    second = _cell(_Parts(weights[half:], shared | {"go_backwards": True}), choices)
    if second.input_size == first.hidden_size:
        apart = f"convert source[:{half}] and source[{half}:] apart"
        if second.input_size != first.input_size:
            raise ValueError(f"source fits two stacked layers, not two directions; {apart}")
        if "merge_mode" not in options:
            raise ValueError(
                "source fits both a Bidirectional layer and two stacked layers; "
                f"for the first, pass merge_mode='concat', and for the second, {apart}"
            )
    return _both_directions([first, second], "concat", choices)


def _from_layer(layer: Any, choices: _Choices) -> Any:
    inner = layer.layer if _kind(layer) == "TimeDistributed" else layer
    if _kind(inner) == "Dense":
        return _dense(_read_weights(inner, inner, ["activation"]), layer.name, choices)
    if _kind(layer) == "Bidirectional":
        sides = layer.forward_layer, layer.backward_layer
        cells = [_cell(_read_recurrent(side), choices) for side in sides]
        return _both_directions(cells, layer.merge_mode, choices)
    return _one_direction(_read_recurrent(layer), choices)


def _package(layer: object) -> str:
    return type(layer).__module__.partition(".")[0]


def _kind(layer: object) -> str | None:
    """The name of one of Keras's own classes. A subclass may compute anything, so it has none."""
    return type(layer).__name__ if _package(layer) in ("keras", "tf_keras") else None


def _read_recurrent(layer: Any) -> _Parts:
    cell = layer.cell if _kind(layer) in ("GRU", "LSTM", "RNN") else layer
    if _kind(cell) not in ("GRUCell", "LSTMCell"):
        parts = [f"{part.name}: {type(part).__name__}" for part in getattr(cell, "layers", ())]
        raise (ValueError if hasattr(cell, "get_weights") else TypeError)(
            "source must be a file, one of Keras's own GRU, LSTM, GRUCell, LSTMCell, Bidirectional "
            f"or Dense layers, or its get_weights(), not {type(cell).__name__}"
            + (f"; pick one of its layers: {listing(parts)}" if parts else "")
        )
    return _read_weights(layer, cell, _ACTIVATION_OPTIONS)


def _read_weights(layer: Any, owner: Any, activations: Sequence[str]) -> _Parts:
    """`owner` has the weights: it is the layer or its cell."""
    if not owner.built:
        raise ValueError(f"layer {layer.name!r} is not built, so it has no weights")
    config = owner.get_config() | layer.get_config()
    config |= {option: _activation_name(owner, option) for option in activations}
    config.pop("cell", None)
    return _Parts(owner.get_weights(), config)


def _activation_name(owner: Any, option: str) -> Any:
    """A config will not do: in Keras 2, it gives a user's function called tanh as "tanh"."""
    keras, function = sys.modules[_package(owner)], getattr(owner, option)
    name: str = getattr(function, "__name__", "")
    if function is not getattr(keras.activations, name, None):
        return f"{function!r}, which is not in keras.activations"
    return _versioned(name, int(keras.__version__.partition(".")[0]))


def _versioned(activation: Any, version: int) -> Any:
    return f"keras{version}_hard_sigmoid" if activation == "hard_sigmoid" else activation


def _from_file(path: Path, chosen: Collection[str] | None, choices: _Choices) -> dict[str, Any]:
    from seqkern.convert._keras_files import saved_layers  # it imports h5py, which is optional

    with saved_layers(path) as saved:
        saved = {
            name: layer.part("layer") if layer.kind == "TimeDistributed" else layer
            for name, layer in saved.items()
        }
        everything = listing(f"{name}: {layer.kind}" for name, layer in saved.items())
        usual = [name for name, each in saved.items() if each.kind in (*_SAVED_RECURRENT, "Dense")]
        if chosen is None and not usual:
            raise ValueError(f"it has no recurrent or dense layer, only {everything}")
        names = usual if chosen is None else list(chosen)
        if absent := [name for name in (*names, *choices.without_activation) if name not in saved]:
            raise ValueError(f"it has no layer {listing(absent)}, only {everything}")
        models = {}
        for name in names:
            try:
                models[name] = _from_saved(saved[name], name, choices)
            except ValueError as error:
                others = [other for other in names if other != name]
                advice = f". To leave this layer out, pass layers={others}" if others else ""
                raise ValueError(f"layer {name!r}: {error}{advice}") from None
    return models


def _from_saved(layer: "SavedLayer", name: str, choices: _Choices) -> Any:
    if layer.kind == "Embedding" and len(layer.datasets) == 1:
        return layer.weights()[0]
    if layer.kind == "Dense":
        return _dense(_Parts(layer.weights(), _saved_config(layer)), name, choices)
    if layer.kind != "Bidirectional":
        return _one_direction(_saved_recurrent(layer), choices)
    half, has_own = len(layer.datasets) // 2, bool(layer.config.get("backward_layer"))
    forward = _saved_recurrent(layer.part("layer")._replace(datasets=layer.datasets[:half]))
    second = layer.part("backward_layer" if has_own else "layer")
    backward = _saved_recurrent(second._replace(datasets=layer.datasets[half:]))
    backward.config["go_backwards"] = not forward.config.get("go_backwards")
    cells = [_cell(side, choices) for side in (forward, backward)]
    return _both_directions(cells, layer.config.get("merge_mode", "concat"), choices)


def _saved_recurrent(layer: "SavedLayer") -> _Parts:
    cell = layer.part("cell") if layer.kind == "RNN" else layer
    if cell.kind not in _SAVED_CELLS:
        raise ValueError(f"a {cell.kind} is not supported")
    config = _saved_config(cell) | _saved_config(layer)
    config.pop("cell", None)
    if cell.kind in ("GRU", "GRUCell"):
        config.setdefault("reset_after", False)  # early versions of Keras 2 had no other form
    return _Parts(layer.weights(), config)


def _saved_config(layer: "SavedLayer") -> dict[str, Any]:
    return {
        key: _versioned(value, layer.version) if key in _ACTIVATION_OPTIONS else value
        for key, value in layer.config.items()
    }
