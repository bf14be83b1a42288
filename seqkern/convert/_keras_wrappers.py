"""Converts what Keras puts around weights: directions, stacked cells and a last activation."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from seqkern._adapter_api import read_flag
from seqkern.convert._keras_weights import is_supported, make_cell, make_dense
from seqkern.convert._shared import listing, make_stack
from seqkern.dense import Dense
from seqkern.recurrent import GRU, LSTM, GRUStack, LSTMStack

ACTIVATION_OPTIONS = "activation", "recurrent_activation"
STACKED_BOTH_WAYS = (
    "a Bidirectional of stacked cells is not supported; in Keras, convert its "
    "forward_layer and backward_layer apart, with input_order=True"
)


class Parts(NamedTuple):
    """The weights and options of a dense layer, or of a cell and the layer that runs it."""

    weights: Sequence[Any]
    config: dict[str, Any]


class Choices(NamedTuple):
    """The arguments that the caller gave to from_keras."""

    batch_first: bool | None
    input_order: bool
    without_activation: Collection[str]
    options: dict[str, Any]

    def refuse_options(self) -> None:
        """Refuse all options but the two by which the caller takes over some of a layer's work."""
        if extra := self.options.keys() - {"stateful", "merge_mode"}:
            raise TypeError(f"a layer carries its own options; drop {listing(sorted(extra))}")

    def cell(self, parts: Parts) -> GRU | LSTM:
        """Convert one cell. The caller's `stateful`, if given, overrides the layer's."""
        stateful = {key: value for key, value in self.options.items() if key == "stateful"}
        return make_cell(parts.weights, parts.config | stateful, self.batch_first)


def versioned(activation: Any, version: int | None) -> Any:
    """Add Keras's major version to the name "hard_sigmoid", whose slope changed in Keras 3."""
    is_hard = isinstance(activation, str) and activation == "hard_sigmoid"
    return f"keras{version}_hard_sigmoid" if is_hard and version else activation


def dense_layer(parts: Parts, name: str, choices: Choices) -> Dense:
    """Convert a dense layer, leaving out its activation if the caller asked for that."""
    config = parts.config
    if name in choices.without_activation:
        config = config | {"activation": None}
    elif not is_supported(activation := config.get("activation")):
        raise ValueError(
            f"activation={activation!r} is not supported; to apply it yourself, "
            f"pass without_activation={[*choices.without_activation, name]}"
        )
    return make_dense(parts.weights, config)


def one_way(cells: Sequence[Parts], choices: Choices) -> Any:
    """Convert a layer of one cell, or of stacked ones."""
    layers = list(map(choices.cell, cells))
    # Weights do not say whether their layer returned sequences.
    returns_sequences = read_flag(cells[0].config.get("return_sequences", True), "return_sequences")
    if layers[0].reverse and returns_sequences and not choices.input_order:
        raise ValueError(
            "with go_backwards=True, Keras returns each sequence's rows last to first, whereas "
            "seqkern's y is in input order; convert with input_order=True, and use "
            "sequence_reverse(y, offsets) where you need Keras's order"
        )
    if len(layers) == 1:
        return layers[0]
    try:
        return make_stack([[layer] for layer in layers])
    except (TypeError, ValueError):  # a stack's layers are of one kind and size
        return layers


def both_ways(
    sides: Sequence[Sequence[GRU | LSTM]], merge_mode: object, choices: Choices
) -> GRUStack | LSTMStack:
    """Join a Bidirectional layer's directions, each given as its cells."""
    if any(len(side) != 1 for side in sides):
        raise ValueError(STACKED_BOTH_WAYS)
    (forward,), (backward,) = sides
    if str(merge_mode := choices.options.get("merge_mode", merge_mode)) != "concat":
        raise ValueError(
            f"merge_mode={merge_mode!r} is not supported; convert with merge_mode='concat', "
            "and merge the two halves of y yourself"
        )
    if forward.reverse:
        raise ValueError("go_backwards=True is not supported on a Bidirectional's forward layer")
    if type(forward) is not type(backward):
        raise ValueError("source has a GRU in one direction and an LSTM in the other")
    return make_stack([[forward, backward]])
