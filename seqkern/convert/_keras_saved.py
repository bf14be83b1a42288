"""Chooses and converts the layers of a Keras file."""

import os
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seqkern.convert._keras_layers import CELL_KINDS, MATRIX, SavedLayer, by_name
from seqkern.convert._keras_weights import in_order, takes_option
from seqkern.convert._keras_wrappers import (
    ACTIVATION_OPTIONS,
    STACKED_BOTH_WAYS,
    Choices,
    Parts,
    both_ways,
    dense_layer,
    one_way,
    versioned,
)
from seqkern.convert._shared import listing

if TYPE_CHECKING:
    from seqkern.convert._keras_files import SavedModel

# The kinds that are chosen by default. Some cannot be converted; they are here so that they raise
# an error, and are not skipped in silence.
_RECURRENT_OR_DENSE = {
    *(*CELL_KINDS, "RNN", "Bidirectional", "Dense", MATRIX, "plain or custom RNN"),
    *("SimpleRNN", "ConvLSTM", "ConvLSTM1D", "ConvLSTM2D", "ConvLSTM3D", "EinsumDense"),
}


def from_file(
    path: str | os.PathLike[str], chosen: Collection[str] | None, choices: Choices
) -> dict[str, Any]:
    from seqkern.convert._keras_files import open_model  # it imports h5py, which is optional

    with open_model(Path(path)) as saved:
        layers = _choose(list(by_name(saved.model)), chosen, choices)
        if saved.has_config:
            choices.refuse_options()
        else:
            _check_options(layers, choices)
        models = {}
        for name, layer in layers.items():
            own = choices if saved.has_config else _choices_for(name, layer, choices)
            try:
                models[name] = _convert(saved, layer, name, own, is_named=chosen is not None)
            except ValueError as error:
                others = [other for other in layers if other != name]
                advice = f". To leave this layer out, pass layers={others}" if others else ""
                raise ValueError(f"layer {name!r}: {error}{advice}") from None
    return models


def _choose(
    saved: list[tuple[str, SavedLayer]], chosen: Collection[str] | None, choices: Choices
) -> dict[str, SavedLayer]:
    """Pick the layers that the caller named, or by default all recurrent and dense ones."""
    everything = listing(f"{name}: {layer.kind}" for name, layer in saved)
    defaults = [(name, each) for name, each in saved if _is_chosen_by_default(each)]
    if chosen is None and not defaults:
        raise ValueError(f"it has no recurrent or dense layer, only {everything}")
    layers = dict(saved) | dict(defaults)
    names = [name for name, _ in defaults] if chosen is None else list(chosen)
    if absent := [name for name in (*names, *choices.without_activation) if name not in layers]:
        raise ValueError(f"it has no layer {listing(absent)}, only {everything}")
    counts = Counter(name for name, _ in defaults)
    if repeated := [name for name in names if counts[name] > 1]:
        raise ValueError(
            f"several layers are called {repeated[0]!r}; load the model in Keras, and convert "
            "those layers themselves"
        )
    return {name: layers[name] for name in names}


def _is_chosen_by_default(layer: SavedLayer) -> bool:
    class_name = layer.kind.rpartition(".")[2]
    return class_name in _RECURRENT_OR_DENSE or (bool(layer.problem) and layer.kind != "Embedding")


def _takes(layer: SavedLayer, option: str) -> bool:
    """True if an option means anything for a layer in a file of weights alone."""
    if layer.kind == "Bidirectional":
        return option == "merge_mode" or (
            option != "go_backwards" and _takes(layer.parts[0], option)
        )
    kind = "Dense" if layer.kind == MATRIX else layer.kind
    return kind in ("GRU", "LSTM", "Dense") and takes_option(kind, option)


def _check_options(layers: Mapping[str, SavedLayer], choices: Choices) -> None:
    """Refuse options that are unknown or ambiguous, or that name a layer which cannot take them."""
    for option, value in choices.options.items():
        takers = [name for name, layer in layers.items() if _takes(layer, option)]
        if isinstance(value, Mapping):
            if others := value.keys() - takers:
                raise ValueError(
                    f"{option} names {listing(others)}, but only {listing(takers)} can take it"
                )
        elif not any(takes_option(kind, option) for kind in ("GRU", "LSTM", "Dense")):
            if option != "merge_mode":
                raise TypeError(f"{option!r} is no option of a Keras GRU, LSTM or Dense")
        elif option == "activation":
            left = [name for name in takers if name not in choices.without_activation]
            if len({layers[name].kind in ("Dense", MATRIX) for name in left}) > 1:
                raise ValueError(
                    "activation could be meant for its dense or its recurrent layers; give it by "
                    f"layer, as a dict with some of the keys {listing(left)}"
                )


def _choices_for(name: str, layer: SavedLayer, choices: Choices) -> Choices:
    """Narrow the caller's options to those for one layer."""
    options = {
        option: value[name] if isinstance(value, Mapping) else value
        for option, value in choices.options.items()
        if (name in value if isinstance(value, Mapping) else _takes(layer, option))
    }
    return choices._replace(options=options)


def _convert(
    saved: "SavedModel", layer: SavedLayer, name: str, choices: Choices, is_named: bool
) -> Any:
    """Convert one layer of a file. `is_named` says that the caller listed it in `layers`."""
    if problems := [lineage[-1].problem for lineage in layer.walk() if lineage[-1].problem]:
        raise ValueError(problems[0])
    knows_activation = "activation" in choices.options or name in choices.without_activation
    if layer.kind == "Embedding" or (layer.kind == MATRIX and is_named and not knows_activation):
        table, *others = saved.weights_of(layer).values()
        if others:
            raise ValueError("it has more than its table; it may be quantised")
        return table
    if layer.kind in ("Dense", MATRIX):
        if not (saved.has_config or knows_activation):
            raise ValueError(
                "weights alone do not record a dense layer's activation; pass "
                f"activation={{{name!r}: ...}}, with None for a layer that has none"
            )
        return dense_layer(_parts(saved, layer, [], choices), name, choices)
    if layer.kind != "Bidirectional":
        return one_way(_cells_of(saved, layer, choices), choices)
    if any(side.is_model for side in layer.parts):  # as stacked cells are, in weights alone
        raise ValueError(STACKED_BOTH_WAYS)
    sides = [list(map(choices.cell, _cells_of(saved, side, choices))) for side in layer.parts]
    return both_ways(sides, layer.config.get("merge_mode", "concat"), choices)


def _cells_of(saved: "SavedModel", layer: SavedLayer, choices: Choices) -> list[Parts]:
    """Read the weights and options of each cell in a recurrent layer."""
    inner = layer.parts[0] if layer.kind == "RNN" else layer
    cells = inner.parts if inner.kind == "StackedRNNCells" and inner.parts else [inner]
    if others := [cell.kind for cell in cells if cell.kind not in CELL_KINDS]:
        raise ValueError(f"{others[0]} is not supported")
    return [_parts(saved, cell, [layer], choices) for cell in cells]


def _parts(
    saved: "SavedModel", owner: SavedLayer, around: list[SavedLayer], choices: Choices
) -> Parts:
    """Read a dense layer or a cell, with the options of the layers `around` it."""
    if not saved.has_config:
        config = {key: value for key, value in choices.options.items() if key != "merge_mode"}
    else:  # early versions of Keras 2 had no other form of GRU
        config = {"reset_after": False} if owner.kind in ("GRU", "GRUCell") else {}
    for layer in owner, *around:
        config |= layer.config
    for option in config.keys() & set(ACTIVATION_OPTIONS):
        config[option] = versioned(config[option], saved.version)
    return Parts(in_order(saved.weights_of(owner)), config)
