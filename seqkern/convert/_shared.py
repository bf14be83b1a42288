"""What several converters need."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from seqkern._core import refuse_masked
from seqkern._types import Array
from seqkern.trees import CodeTree

# Enough names to recognise a model by, and few enough to read.
_MOST_LISTED = 12
_OTHER_CELLS: dict[float, str] = {1: ", as in a plain RNN", 4: ", as in an LSTM"}


class TreeModel(NamedTuple):
    """A hierarchical softmax: its tree, and one weight row per inner node."""

    tree: CodeTree
    weight: Array


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` without an import: a module that is not loaded has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def to_array(value: Any, name: str) -> Array:
    """A parameter as an array. A tensor may need gradients, be on a GPU or be bfloat16."""
    if is_instance(value, "torch", "Tensor"):
        narrow = value.is_floating_point() and value.element_size() < 4
        value = (value.float() if narrow else value).numpy(force=True)
    with errors_in(name):
        array = np.asarray(value)
    refuse_masked(value, name)
    if not np.can_cast(array.dtype, float, "same_kind"):
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    return array


def reset_first(array: Array) -> Array:
    """Reorder the first axis from update, reset, candidate to reset, update, candidate."""
    update, reset, candidate = np.split(array, 3)
    return np.concatenate([reset, update, candidate])


def check_shape(array: Array, name: str, *shape: int | str) -> None:
    """A letter in `shape` stands for any size."""
    if array.ndim != len(shape) or any(
        isinstance(wanted, int) and size != wanted
        for size, wanted in zip(array.shape, shape, strict=True)
    ):
        wanted_shape = str(shape).replace("'", "")
        raise ValueError(f"{name} must have shape {wanted_shape}, not {array.shape}")


def hidden_size(recurrent: Array, name: str, gate_axis: int) -> int:
    """H, from a recurrent matrix that must have 3H entries along `gate_axis`."""
    shape = ["H", "H"]
    shape[gate_axis] = "3H"
    check_shape(recurrent, name, *shape)
    hidden = recurrent.shape[1 - gate_axis]
    gates = recurrent.shape[gate_axis] / hidden if hidden else 0
    if gates != 3:
        raise ValueError(
            f"{name} has shape {recurrent.shape}{_OTHER_CELLS.get(gates, '')}; "
            f"a GRU's is ({', '.join(shape)})"
        )
    return int(hidden)


def listing(names: Iterable[object]) -> str:
    shown = [repr(name) for name in names]
    if len(shown) > _MOST_LISTED:
        shown[_MOST_LISTED:] = [f"and {len(shown) - _MOST_LISTED} more"]
    return ", ".join(shown) or "nothing"


@contextmanager
def errors_in(place: str) -> Iterator[None]:
    """Say which part of the source a ValueError is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
