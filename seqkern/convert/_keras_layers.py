"""Describes a saved Keras model as a tree of layers, to which each format's reader adds weights."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from seqkern._adapter_api import CELLS

# The kinds of layer that own a cell's weights.
CELL_KINDS = "GRU", "LSTM", "CuDNNGRU", "CuDNNLSTM", "GRUCell", "LSTMCell"
# A matrix with no bias, whose class the file does not record: a dense layer's, or an embedding's.
MATRIX = "matrix"
# The entries of a config that hold a wrapper's layer or cell.
_WRAPPED = {"TimeDistributed": "layer", "RNN": "cell"}

UNEXPLAINED = "{} is not supported, though it holds weights like a recurrent or dense layer's"

# One layer's or cell's own HDF5 datasets, by role: kernel, recurrent_kernel, bias or embeddings.
Weights = dict[str, Any]


@dataclass(eq=False)
class SavedLayer:
    """A model, layer or cell. `config` lacks the entries that became its `parts`."""

    kind: str
    name: str
    config: dict[str, Any] = field(default_factory=dict)
    parts: list["SavedLayer"] = field(default_factory=list)
    is_model: bool = False
    is_shared: bool = False  # Keras marks each use of a layer after its first
    weights: Weights = field(default_factory=dict)
    # Why its weights cannot be trusted, or that it has some which no supported layer explains.
    problem: str = ""

    @property
    def is_supported(self) -> bool:
        return self.kind in (*CELL_KINDS, "Dense", "Embedding")

    def walk(self, above: tuple["SavedLayer", ...] = ()) -> Iterator[tuple["SavedLayer", ...]]:
        """Yield for this layer, and each inside it, a tuple of its ancestors and then itself."""
        yield (lineage := (*above, self))
        for part in self.parts:
            yield from part.walk(lineage)


def read_model(entry: Mapping[str, Any]) -> SavedLayer:
    """Build the tree of layers from the config entry of a model or layer."""
    if isinstance(entry["config"], list):  # a Sequential, in early versions of Keras 2
        entry = {**entry, "config": {"name": "", "layers": entry["config"]}}
    kind, config = _kind(entry), dict(entry["config"])
    # A user's get_config may leave the name out.
    layer = SavedLayer(kind, config.get("name", entry.get("name", entry["class_name"])), config)
    layer.is_shared, layer.is_model = "shared_object_id" in entry, _lists_layers(config)
    if layer.is_model or kind == "StackedRNNCells":
        layer.parts = list(map(read_model, config.pop("layers" if layer.is_model else "cells")))
    elif kind in _WRAPPED:
        layer.parts = [read_model(config.pop(_WRAPPED[kind]))]
    elif kind == "Bidirectional":
        forward = config.pop("layer")
        layer.parts = [read_model(forward)]
        # Refused here, since each level of nesting would double the tree.
        if any(lineage[-1].kind == kind for lineage in layer.parts[0].walk()):
            raise ValueError("it has a Bidirectional inside another, which Keras cannot run")
        layer.parts.append(read_model(config.pop("backward_layer", 0) or forward))
        layer.parts[1].config["go_backwards"] = not forward["config"].get("go_backwards")
    return layer


def _lists_layers(config: Mapping[str, Any]) -> bool:
    """True if a config is a model's: it has a list of layer entries."""
    layers = config.get("layers")
    return isinstance(layers, list) and all(
        isinstance(each, dict) and "class_name" in each for each in layers
    )


def _kind(entry: Mapping[str, Any]) -> str:
    """Get an entry's class name. A user's class gains its module, as Keras may use the name too."""
    module = str(entry.get("module", "keras") or "custom")
    is_keras = module.partition(".")[0] in ("keras", "tf_keras")
    return str(entry["class_name"]) if is_keras else f"{module}.{entry['class_name']}"


def by_name(model: SavedLayer, prefix: str = "") -> Iterator[tuple[str, SavedLayer]]:
    """Yield each layer with its name, which is "model/layer" in a nested model.

    A TimeDistributed gives the layer that it wraps, under the wrapper's name.
    """
    for layer in model.parts:
        name = prefix + layer.name
        while layer.kind == "TimeDistributed" and not layer.problem:
            (layer,) = layer.parts
        yield name, layer
        if layer.is_model:
            yield from by_name(layer, f"{name}/")


def shape_of(weights: Weights) -> tuple[str, int] | None:
    """Get (role, units) from the weight that shows a layer's kind, as in ("kernel", 64).

    Return None if there is no such weight, or it is not a matrix.
    """
    for role, axis in ("recurrent_kernel", 0), ("embeddings", 1), ("kernel", 1):
        if role in weights:
            return (role, weights[role].shape[axis]) if weights[role].ndim == 2 else None
    return None


def guess_layer(name: str, weights: Weights) -> SavedLayer | None:
    """Describe a layer by its weights alone, if they are like those of one that converts."""
    if (shape := shape_of(weights)) is None:
        return SavedLayer("ConvLSTM", name) if "recurrent_kernel" in weights else None
    kind = {"kernel": "Dense", "embeddings": "Embedding"}.get(shape[0])
    if kind is None:
        blocks = weights["recurrent_kernel"].shape[1] / max(shape[1], 1)
        kind = next(
            (k for k, cell in CELLS.items() if cell.blocks == blocks), "plain or custom RNN"
        )
    return SavedLayer(kind, name, weights=weights)


def both_directions(name: str, forward: SavedLayer, backward: SavedLayer) -> SavedLayer:
    backward.config["go_backwards"] = True
    return SavedLayer("Bidirectional", name, parts=[forward, backward])
