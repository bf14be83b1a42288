"""Holds the helpers that several converters need."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from seqkern._adapter_api import CELLS, Array, read_flag, refuse_masked
from seqkern.code_tree import CodeTree
from seqkern.recurrent import GRU, LSTM, GRUStack, LSTMStack

# Enough names to recognise a model by, and few enough to read.
_MOST_LISTED = 12
_CELL_NAMES: dict[float, str] = {1: "a plain RNN"} | {c.blocks: c.phrase for c in CELLS.values()}


class TreeModel(NamedTuple):
    """A hierarchical softmax: its tree, and one weight row per inner node."""

    tree: CodeTree
    weight: Array


def is_instance(value: object, module: str, name: str) -> bool:
    """Test `isinstance` without an import: a module that is not loaded has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def to_array(value: Any, name: str) -> Array:
    """Read a parameter as a real array, even a tensor with gradients, on a GPU or in bfloat16."""
    if is_instance(value, "torch", "Tensor"):
        narrow = value.is_floating_point() and value.element_size() < 4
        value = (value.float() if narrow else value).numpy(force=True)
    with errors_in(name):
        array = np.asarray(value)
    refuse_masked(value, name)
    if not np.can_cast(array.dtype, float, "same_kind"):
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    return array


def reorder_blocks(array: Array, order: Sequence[int]) -> Array:
    """Cut the first axis into equal blocks, and take them in this order."""
    blocks = np.split(array, len(order))
    return np.concatenate([blocks[i] for i in order])


def reset_first(array: Array) -> Array:
    """Reorder the first axis from update, reset, candidate to reset, update, candidate."""
    return reorder_blocks(array, (1, 0, 2))


def read_batch_first(given: object, source_is_time_major: bool) -> bool | None:
    """Decide a converted layer's `batch_first`, from the caller's or else the source's.

    A time-major source gives None, which makes the layer refuse 3-D input: it could be either way.
    """
    if given is None:
        return None if source_is_time_major else True
    return read_flag(given, "batch_first")


def make_stack(levels: Sequence[Sequence[GRU | LSTM]]) -> GRUStack | LSTMStack:
    """Make a stack from levels, each of which holds one direction or both."""
    layers: list[Any] = [level[0] if len(level) == 1 else tuple(level) for level in levels]
    stack: GRUStack | LSTMStack = CELLS[type(levels[0][0]).__name__].stack(layers)
    return stack


def check_shape(array: Array, name: str, *shape: int | str) -> None:
    """Raise a ValueError unless an array has `shape`, in which a string stands for any size."""
    if array.ndim != len(shape) or any(
        isinstance(wanted, int) and size != wanted
        for size, wanted in zip(array.shape, shape, strict=True)
    ):
        wanted_shape = str(shape).replace("'", "")
        raise ValueError(f"{name} must have shape {wanted_shape}, not {array.shape}")


def identify_cell(
    recurrent: Array, name: str, gate_axis: int, cells: Sequence[str] = tuple(CELLS)
) -> tuple[str, int]:
    """Find which of `cells` has a recurrent matrix of this shape. Return its name and H."""
    found = ""
    if recurrent.ndim == 2 and (hidden := recurrent.shape[1 - gate_axis]):
        blocks = recurrent.shape[gate_axis] / hidden
        for cell in cells:
            if CELLS[cell].blocks == blocks:
                return cell, hidden
        if blocks in _CELL_NAMES:
            found = f", as in {_CELL_NAMES[blocks]}"
    pattern = "(H, {}H) for {}" if gate_axis else "({}H, H) for {}"
    wanted = " or ".join(pattern.format(CELLS[c].blocks, CELLS[c].phrase) for c in cells)
    raise ValueError(f"{name} has shape {recurrent.shape}{found}; it must be {wanted}")


def torch_layout_layer(weights: dict[str, Any], name: str, **options: Any) -> GRU | LSTM:
    """Make the layer that has these weights, by PyTorch's names. `name` is that of weight_hh."""
    # A projection makes weight_hh (4H, P), and only LSTMs have one.
    cell = "LSTM" if "weight_hr" in weights else identify_cell(weights["weight_hh"], name, 0)[0]
    layer: GRU | LSTM = CELLS[cell].layer(**weights, **options)
    return layer


def listing(names: Iterable[object]) -> str:
    """Quote names for an error message, cutting a long list short."""
    shown = [repr(name) for name in names]
    if len(shown) > _MOST_LISTED:
        shown[_MOST_LISTED:] = [f"and {len(shown) - _MOST_LISTED} more"]
    return ", ".join(shown) or "nothing"


@contextmanager
def errors_in(place: str) -> Iterator[None]:
    """Prefix any ValueError with `place`, the part of the source that it is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
