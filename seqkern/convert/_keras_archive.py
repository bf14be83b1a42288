"""Finds each layer's weights in Keras's newer format, of .keras and .weights.h5 files.

A layer's HDF5 group is named after the attribute that holds it or, in a list, after its class:
dense, dense_1, and so on. Its own weights are vars/0, vars/1, in the order in which they were made.
A shared layer is stored once.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

from seqkern.convert._keras_layers import (
    MATRIX,
    UNEXPLAINED,
    SavedLayer,
    Weights,
    both_directions,
    guess_layer,
    shape_of,
)

# The attributes in which each kind of wrapper holds its parts.
_ATTRIBUTES = {
    "TimeDistributed": ["layer"],
    "RNN": ["cell"],
    "Bidirectional": ["forward_layer", "backward_layer"],
}
_LISTS = "layers", "cells"  # the attributes that hold a list of parts
_AMBIGUOUS = (
    "it is shared, or follows a shared layer, and the file does not show which weights are its "
    "own; load the model in Keras, and convert the layer itself"
)
# Keras's own layers whose weights can look like a dense layer's.
_NOT_DENSE = re.compile(r"p_re_lu|.*normalization|.*embedding")


class _Store:
    """An index of a file's groups. A path ends in a slash, except the root's, which is empty."""

    def __init__(self, items: Mapping[str, Any]) -> None:
        self.arrays: dict[str, dict[str, Any]] = defaultdict(dict)
        self.children: dict[str, dict[str, None]] = defaultdict(dict)
        self.names: dict[str, str] = {}
        self.with_arrays: set[str] = set()  # groups with arrays at any depth
        for spelled, item in items.items():
            # Some versions wrote Windows's separator. TensorFlow 2.13 had another word for layers.
            path = spelled.replace("\\", "/").replace("_layer_checkpoint_dependencies", "layers")
            words, group = path.split("/"), ""
            is_array = hasattr(item, "shape") and words[-2:-1] == ["vars"]
            for word in words[: -2 if is_array else -1]:
                self.children[group][word] = None
                group += f"{word}/"
                self.with_arrays.update([group] * is_array)
            if is_array:
                self.arrays[group][words[-1]] = item
            elif words[-1] == "vars" and "name" in item.attrs:
                self.names[group] = str(item.attrs["name"])


def _by_role(arrays: Mapping[str, Any], kind: str) -> Weights:
    """Name a layer's numbered arrays by role. An extra one keeps its name, such as vars/3."""
    roles = {"Embedding": ["embeddings"], "Dense": ["kernel", "bias"]}.get(kind)
    names = dict(zip("012", roles or ["kernel", "recurrent_kernel", "bias"], strict=False))
    return {names.get(number, f"vars/{number}"): array for number, array in arrays.items()}


def _by_shape(arrays: Mapping[str, Any]) -> Weights:
    """Give roles to weights that look like a cell's or a dense layer's, and none to any others."""
    shapes = [arrays[str(i)].shape for i in range(len(arrays)) if str(i) in arrays]
    if not shapes or len(shapes[0]) != 2:
        return {}
    if len(shapes) > 1 and len(shapes[1]) == 2:
        return _by_role(arrays, "cell") if shapes[1][1] == shapes[0][1] else {}
    return _by_role(arrays, "Dense") if shapes[1:2] in ([], [shapes[0][1:]]) else {}


def _class_of(word: str) -> str:
    return re.sub(r"_\d+$", "", word)


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", name).lower()


def give_weights(model: SavedLayer, items: Mapping[str, Any], version: int) -> None:
    """Fill in a model's weights. `items` are the file's groups and datasets, by path."""
    store = _Store(items)
    placed: dict[str, SavedLayer] = {}
    stored: dict[Hashable, list[SavedLayer]] = defaultdict(list)  # by likeness

    def place(layer: SavedLayer, group: str | None) -> None:
        """Give a layer and its parts the weights in `group`, which is None if it is unknown."""
        twins = stored[_likeness(layer)]
        if group not in store.with_arrays and layer.is_shared and len(twins) == 1:
            layer.parts, layer.weights = twins[0].parts, twins[0].weights
            layer.problem = twins[0].problem
            return
        if group is not None:
            placed[group] = layer
        if group in store.with_arrays:
            twins.append(layer)
        if layer.is_supported:
            own = f"{group}cell/" if layer.kind in ("GRU", "LSTM") else group
            layer.weights = _by_role(store.arrays.pop(own or "?", {}), layer.kind)
            if not layer.weights:
                is_doubt = layer.is_shared or group is None
                layer.problem = _AMBIGUOUS if is_doubt else "the file lacks its weights"
        for part, inner in zip(layer.parts, groups_of_parts(layer, group), strict=True):
            place(part, inner)

    def groups_of_parts(layer: SavedLayer, group: str | None) -> list[str | None]:
        if group is None or layer.kind in _ATTRIBUTES or not layer.parts:
            names = _ATTRIBUTES.get(layer.kind, [""] * len(layer.parts))
            return [None if group is None else f"{group}{name}/" for name in names]
        listed = f"{group}{'layers' if layer.is_model else 'cells'}/"
        by_class: dict[str, list[SavedLayer]] = defaultdict(list)
        for part in layer.parts:
            by_class[_snake_case(part.kind.rpartition(".")[2])].append(part)
        groups: dict[SavedLayer, str] = {}
        for word, parts in by_class.items():
            numbered = [f"{word}_{i}" if i else word for i in range(len(parts))]
            # Keras 2 writes a group for every layer, but may not count one that it has met before.
            if version == 2:
                numbered = [name for name in numbered if name in store.children[listed]]
                if len(numbered) != len(parts):
                    parts = [part for part in parts if not part.is_shared]
            if len(numbered) == len(parts):
                groups |= {p: f"{listed}{name}/" for p, name in zip(parts, numbered, strict=True)}
        return [groups.get(part) for part in layer.parts]

    place(model, "")
    for group, arrays in store.arrays.items():
        if shape_of(_by_shape(arrays)):
            _blame_owner(group, placed)


def _blame_owner(group: str, placed: Mapping[str, SavedLayer]) -> None:
    """Set a `problem` on the layer that holds `group`, whose weights no supported layer took."""
    words = group.split("/")
    above = ("".join(f"{word}/" for word in words[:n]) for n in range(len(words) - 1, -1, -1))
    start = next(each for each in above if each in placed)
    owner, attribute = placed[start], group.removeprefix(start).partition("/")[0]
    if owner.is_model and attribute not in (*_LISTS, *(part.name for part in owner.parts)):
        problem = "it lies in an attribute of its model, which the file does not describe"
        owner.parts.append(SavedLayer("layer", attribute, problem=problem))
    # The weights of one of Keras's own classes are no dense layer's, whatever their shapes.
    elif not owner.parts and (attribute or "." in owner.kind):
        owner.problem = UNEXPLAINED.format(owner.kind)


def _likeness(layer: SavedLayer) -> Hashable:
    """Make a key that is the same for every use of a shared layer.

    Keras marks only the later uses as shared, so the first must be found by this key.
    """
    return layer.kind, layer.name, str(layer.config.get("units")), *map(_likeness, layer.parts)


def guess_model(items: Mapping[str, Any]) -> SavedLayer:
    """Describe a file of weights alone, by their groups and shapes."""
    return _guess_layer(_Store(items), "", "", None) or SavedLayer("Model", "", is_model=True)


def _guess_layer(store: _Store, group: str, name: str, kind: str | None) -> SavedLayer | None:
    """Describe the layer or model in a group, or return None if it holds nothing of interest.

    `kind` is the layer's class in snake case, where the group's name shows that.
    """
    if re.fullmatch(r"conv_lstm\d_?d", kind or ""):
        return SavedLayer("ConvLSTM", name)
    parts: dict[str, SavedLayer] = {}
    for word in store.children[group]:
        members = store.children[f"{group}{word}/"] if word in _LISTS else [word]
        for member in members:
            inner = f"{group}{word}/{member}/" if word in _LISTS else f"{group}{word}/"
            own_name = store.names.get(inner, member) if word == "layers" else member
            own_kind = _class_of(member) if word in _LISTS else None
            if part := _guess_layer(store, inner, own_name, own_kind):
                parts[inner.removeprefix(group)] = part
    if (own := _guess_own(store.arrays.get(group, {}), name, kind)) and not parts:
        return own
    if list(parts) == ["cell/"] and not parts["cell/"].is_model:
        layer = parts["cell/"]
        layer.name = name
        if kind not in (None, "gru", "lstm", "rnn", "simple_rnn"):
            layer.problem = UNEXPLAINED.format(kind)
    elif kind == "time_distributed" and list(parts) == ["layer/"]:
        layer = SavedLayer("TimeDistributed", name, parts=[parts["layer/"]])
    elif parts.keys() == {"forward_layer/", "backward_layer/"}:
        layer = both_directions(name, parts["forward_layer/"], parts["backward_layer/"])
        if kind not in (None, "bidirectional"):
            layer.problem = UNEXPLAINED.format(kind)
    else:
        inside = [*parts.values(), *filter(None, [own])]
        layer = SavedLayer("Model", name, parts=inside, is_model=True)
    return layer if parts else None


def _guess_own(arrays: Mapping[str, Any], name: str, kind: str | None) -> SavedLayer | None:
    """Describe a layer by the arrays directly in its group, if they are like any that convert."""
    if kind == "embedding":
        return guess_layer(name, _by_role(arrays, "Embedding"))
    layer = guess_layer(name, _by_shape(arrays))
    if layer is None or _NOT_DENSE.fullmatch(kind or ""):
        return None
    if kind is None and len(arrays) == 1:
        layer.kind = MATRIX
    elif kind not in (None, "dense", "gru_cell", "lstm_cell", "cu_dnngru", "cu_dnnlstm"):
        layer.problem = UNEXPLAINED.format(kind)
    return layer
