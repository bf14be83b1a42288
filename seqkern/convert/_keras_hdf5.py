"""Finds each layer's weights in Keras's older format, the .h5 file.

The file has a group for each layer of the outer model, which lists all the weights inside that
layer. Frozen weights come last in the list, so weights are matched to layers by name, not position.
A name is a scope and then a role, as in ``encoder/lstm/lstm_cell/kernel``. The scope names the
layers that were being built when the weight was made.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from seqkern.convert._keras_layers import (
    CELL_KINDS,
    UNEXPLAINED,
    SavedLayer,
    Weights,
    both_directions,
    guess_layer,
    shape_of,
)
from seqkern.convert._keras_weights import role_of

Scope = tuple[str, ...]  # the names before a weight's role
Lineage = tuple[SavedLayer, ...]  # a layer's ancestors from the model down, and then itself

# The names that Keras gives to a cell that the user did not name.
_AUTOMATIC_CELL = re.compile(r"(lstm|gru|simple_rnn)_cell(_\d+)*")
_NORMALISING = "gamma", "beta", "moving_mean", "moving_variance"  # a normalisation layer's roles
_UNPAIRED = (
    "the names in this file do not show which directions belong together; load the weights into "
    "their model in Keras, and convert the layer itself"
)
_AMBIGUOUS = (
    "the names in this .h5 file do not show which weights are its own; load the model in Keras, "
    "and save it as a .keras file, or convert the layer itself"
)


def decoded(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _read_names(group: Any, name: str) -> list[str]:
    """Read a list of names. Keras cuts a long one into numbered attributes."""
    numbered = itertools.takewhile(group.attrs.__contains__, map(f"{name}{{}}".format, range(9999)))
    keys = [name] if name in group.attrs else numbered
    return [decoded(each) for key in keys for each in group.attrs[key]]


def _scopes_in(items: Mapping[str, Any], group: str) -> dict[Scope, Weights]:
    """Gather the weights that a group lists, by scope and then by role, in the list's order."""
    scopes: dict[Scope, Weights] = {}
    for name in _read_names(items[group], "weight_names") if group in items else ():
        *scope, _ = name.split("/")
        role, copy = role_of(name)
        scopes.setdefault((*scope, *copy), {})[role] = items[f"{group}/{name}"]
    return scopes


def give_weights(model: SavedLayer, items: Mapping[str, Any], version: int) -> None:
    """Fill in a model's weights. `items` are the file's groups and datasets, by path."""
    for outer in model.parts:
        scopes = _scopes_in(items, f"model_weights/{outer.name}")
        lineages = list(outer.walk((model,)))
        leaves = [lineage for lineage in lineages if lineage[-1].is_supported]
        others = {last.name: last for *_, last in lineages if not (last.parts or last.is_supported)}
        if len(scopes) == len(leaves) == 1 and not others:
            (leaves[0][-1].weights,) = scopes.values()
            continue
        # For each shape, the layers that want such weights, and the scopes that have them.
        alike: dict[Any, tuple[list[Lineage], dict[Scope, Weights]]] = defaultdict(lambda: ([], {}))
        for lineage in leaves:
            alike[_wanted_shape(lineage[-1])][0].append(lineage)
        for scope, weights in scopes.items():
            alike[shape_of(weights)][1][scope] = weights
        for shape, (rivals, candidates) in alike.items():
            for scope in _assign_weights(rivals, candidates, others, version) if shape else ():
                owner = next((others[name] for name in reversed(scope) if name in others), outer)
                if shape[0] != "embeddings":
                    owner.problem = UNEXPLAINED.format(owner.kind)
    # A layer that has weights in the file but no entry in the config must not be lost in silence.
    described = {outer.name for outer in model.parts}
    for name in _read_names(items["model_weights"], "layer_names"):
        shapes = map(shape_of, _scopes_in(items, f"model_weights/{name}").values())
        if name not in described and any(shape and shape[0] != "embeddings" for shape in shapes):
            model.parts.append(SavedLayer("layer", name, problem=UNEXPLAINED.format("its class")))


def _wanted_shape(layer: SavedLayer) -> tuple[str, int]:
    """Work out from a layer's config what `shape_of` should give for its weights."""
    if layer.kind == "Embedding":
        return "embeddings", layer.config["output_dim"]
    return "recurrent_kernel" if layer.kind in CELL_KINDS else "kernel", layer.config["units"]


def _assign_weights(
    rivals: list[Lineage],
    candidates: dict[Scope, Weights],
    others: Mapping[str, SavedLayer],
    version: int,
) -> set[Scope]:
    """Give each of the `rivals`, layers of one shape, its weights from `candidates`.

    If any match is in doubt, all the rivals get a `problem` instead. `others` are the unsupported
    layers, by name. Return the scopes that are left over after a match.
    """
    for renumbered in False, True:
        if len(candidates) == 1 and len({lineage[-1].name for lineage in rivals}) == 1:
            chosen = list(candidates) * len(rivals)  # of one layer, which may be shared
        else:
            chosen = _match_names(rivals, candidates, renumbered)
            if chosen and _were_renamed(rivals, chosen, list(candidates), version):
                break
        left = candidates.keys() - chosen
        is_explained = all(others.keys() & {*scope, *_unnumbered(scope)} for scope in left)
        if len(chosen) == len(rivals) and (is_explained or not rivals):
            for lineage, scope in zip(rivals, chosen, strict=True):
                # A layer of another kind may have the same name, and so its weights the same scope.
                is_mixed = lineage[-1].name in others
                lineage[-1].weights = (
                    _without_normalising(candidates[scope]) if is_mixed else candidates[scope]
                )
            return left
    for lineage in rivals:
        lineage[-1].problem = _AMBIGUOUS if candidates else "the file lacks its weights"
    return set()


def _were_renamed(
    rivals: list[Lineage], chosen: list[Scope], listed: list[Scope], version: int
) -> bool:
    """True if the match gives layers their weights out of the list's order.

    That shows that layers were renamed: weights keep the names that their layers had when built.
    """
    places = {scope: place for place, scope in enumerate(listed)}
    trainable, frozen = _listing_order(list(zip(rivals, chosen, strict=True)), version)
    order = [places[scope] for scope in dict.fromkeys(trainable + frozen)]
    return order != sorted(order)


def _listing_order(
    matches: list[tuple[Lineage, Scope]], version: int, depth: int = 1
) -> tuple[list[Scope], list[Scope]]:
    """Return the scopes as Keras lists them: those that it counts as trainable, then the others.

    Keras 2 asks every model on the way down whether it is frozen. Keras 3 asks only the outermost.
    """
    trainable: list[Scope] = []
    frozen: list[Scope] = []
    for _, group in itertools.groupby(matches, lambda match: id(match[0][depth])):
        inside = list(group)
        lineage = inside[0][0]
        is_innermost = depth == len(lineage) - 1
        if is_innermost:
            first, last = [scope for _, scope in inside], list[Scope]()
        else:
            first, last = _listing_order(inside, version, depth + 1)
        is_asked = version < 3 or depth == 1 or is_innermost
        if is_asked and not lineage[depth].config.get("trainable", True):
            first, last = [], (first + last if version < 3 else [scope for _, scope in inside])
        trainable += first
        frozen += last
    return trainable, frozen


def _without_normalising(weights: Weights) -> Weights:
    return {role: each for role, each in weights.items() if role not in _NORMALISING}


def _match_names(
    rivals: list[Lineage], candidates: Mapping[Scope, Weights], renumbered: bool
) -> list[Scope]:
    """Choose for each layer the scope that shares the longest ending with its path.

    Return an empty list if any choice is in doubt. With `renumbered`, ignore suffixes such as _1,
    which TensorFlow 1 adds to the scopes of a model that a process builds for the second time.
    """
    by_ending: dict[Scope, set[Scope]] = defaultdict(set)
    for scope in candidates:
        names = _unnumbered(scope) if renumbered else scope
        for spelling in names, _without_cell(names):
            for length in range(1, len(spelling) + 1):
                by_ending[spelling[-length:]].add(scope)
    chosen: list[Scope] = []
    contested: set[Scope] = set()
    for lineage in rivals:
        endings = [each[i:] for each in _paths_of(lineage) for i in range(len(each))]
        found = [ending for ending in endings if ending in by_ending]
        longest = max(map(len, found), default=0)
        best = set().union(*(by_ending[ending] for ending in found if len(ending) == longest))
        if len(best) != 1:
            return []
        chosen += best
        contested |= best if any(len(by_ending[ending]) > 1 for ending in found) else set()
    users = Counter(chosen)
    names_by_scope = {
        (scope, lineage[-1].name) for scope, lineage in zip(chosen, rivals, strict=True)
    }
    # Layers with the same weights are one shared layer, so they have one name and no other choice.
    is_sound = len(names_by_scope) == len(users) and all(users[each] == 1 for each in contested)
    return chosen if is_sound else []


def _paths_of(lineage: Lineage) -> Iterator[Scope]:
    """Yield the scopes in which a layer's weights may have been made."""
    names, prefixed = [lineage[0].name], [lineage[0].name]
    for holder, layer in itertools.pairwise(lineage):
        prefix = ""  # Keras 2 renames the two directions, but not in their configs
        if holder.kind == "Bidirectional":
            prefix = "forward_" if layer is holder.parts[0] else "backward_"
        names += layer.name.split("/")
        prefixed += (prefix + layer.name).split("/")
    for path in names, prefixed:
        yield tuple(path)
        # In Keras 2, the layer or cell inside these wrappers may have no scope of its own.
        if lineage[-2].kind in ("TimeDistributed", "RNN"):
            yield tuple(path[:-1])


def _without_cell(scope: Scope) -> Scope:
    """Drop a scope's last name if it is a cell's automatic one, such as lstm_cell_3."""
    return scope[:-1] if len(scope) > 1 and _AUTOMATIC_CELL.fullmatch(scope[-1]) else scope


def _unnumbered(scope: Scope) -> Scope:
    """Strip the numeric suffix from each name in a scope."""
    kept = "forward_", "backward_"  # never renumbered, since the scope around them is new
    return tuple(name if name.startswith(kept) else re.sub(r"_\d+$", "", name) for name in scope)


def guess_model(file: Any, items: Mapping[str, Any]) -> SavedLayer:
    """Describe a file of weights alone, by their names and shapes."""
    model = SavedLayer("Model", "", is_model=True)
    for outer in _read_names(file, "layer_names"):
        scopes = _scopes_in(items, outer)
        found = {
            scope: layer
            for scope, weights in scopes.items()
            if (layer := guess_layer("", _without_normalising(weights))) is not None
        }
        # Stacked cells keep their own names, and any other cell goes by its layer's.
        shortened = Counter(map(_without_cell, found))
        layers = {
            _without_cell(scope) if shortened[_without_cell(scope)] == 1 else scope: layer
            for scope, layer in found.items()
        }
        inner = _joined_directions(layers)
        is_alone = len(inner) == 1 and len(found) == len(scopes)
        # Name each layer by what follows `outer` in its scope, unless two names would then clash.
        below = [each[each.index(outer) + 1 :] if outer in each[:-1] else each for each in inner]
        paths = below if len(set(below)) == len(below) else list(inner)
        for path, layer in zip(paths, inner.values(), strict=True):
            layer.name = outer if is_alone else "/".join([outer, *path])
            model.parts.append(layer)
    return model


def _joined_directions(layers: dict[Scope, SavedLayer]) -> dict[Scope, SavedLayer]:
    """Join pairs of cells into Bidirectional layers.

    The cell in a scope forward_x pairs with that in backward_x, or else with the only other cell
    beside it, if that is in a scope backward_y. Cells that this does not pair get a `problem`.
    """
    # For each scope, the cells in each scope inside it.
    below: dict[Scope, dict[str, list[Scope]]] = defaultdict(lambda: defaultdict(list))
    for scope in (scope for scope, layer in layers.items() if "recurrent_kernel" in layer.weights):
        for length, name in enumerate(scope):
            below[scope[:length]][name].append(scope)
    joined = dict(layers)
    for holder, cells in below.items():
        for name in [name for name in cells if name.startswith("forward_") and len(cells) > 1]:
            twin = name.replace("forward_", "backward_", 1)
            names = [name, twin] if twin in cells else [name, *cells.keys() - {name}]
            pair = [scope for each in names for scope in cells[each]]
            if len(pair) == 2 and names[-1].startswith("backward_") and joined.keys() >= set(pair):
                place = holder if len(cells) == 2 and holder not in joined else pair[0]
                joined[place] = both_directions("", *map(joined.pop, pair))
            else:
                for scope in pair:
                    layers[scope].problem = _UNPAIRED
    return joined
