"""Describes a saved value in JSON, and rebuilds it from that description.

Strings, numbers, None and lists stand for themselves. Anything else is an object with one key, its
kind: ``{"dict": {...}}``, ``{"GRU": {its arguments}}``.
"""

import inspect
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from seqkern import recurrent
from seqkern._types import Array
from seqkern.code_tree import CodeTree
from seqkern.dense import Dense, DenseWeights
from seqkern.files._archive import BadFileError, Reader, altered, newer
from seqkern.indexing import SparseRows
from seqkern.ragged import Ragged, TimeMajor
from seqkern.recurrent._models import CELLS

# Stored by class name, with their constructors' arguments. A file can name nothing else.
_MODELS: tuple[type, ...] = (
    Dense,
    *(kind for cell in CELLS.values() for kind in (cell.layer, cell.stack, cell.embedded)),
)
_NAMED_TUPLES: tuple[type, ...] = (
    DenseWeights,
    Ragged,
    SparseRows,
    TimeMajor,
    recurrent.LSTMState,
    *(cell.weights for cell in CELLS.values()),
)
_BUILDERS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: kind for kind in _MODELS + _NAMED_TUPLES},
    "CodeTree.balanced": CodeTree.balanced,
    "CodeTree.from_links": CodeTree.from_links,
}
# NumPy's kinds for booleans, numbers, times and fixed-width text: none holds a pointer.
_ARRAY_KINDS = "biufcmMSU"
_JSON_TYPES = frozenset({str, int, float, bool, type(None)})
# Deeper than any real value, and well within Python's recursion limit.
_MOST_LEVELS = 64
_MOST_AXES = 64  # NumPy refuses more
_WIDEST_VECTOR = 16  # elements, of float32 under AVX-512
_EMBEDDABLE = recurrent.GRU, recurrent.GRUStack, recurrent.LSTM, recurrent.LSTMStack


def describe(value: Any, arrays: list[Array], keys: tuple[str | int, ...]) -> Any:
    """Return the JSON form of `value`, and append its arrays to `arrays`.

    `keys` lead to it from the top of what is being saved, for messages.
    """

    def place() -> str:
        return "value" + "".join(f"[{key!r}]" for key in keys)

    def inner(key: str | int, item: Any) -> Any:
        return item if type(item) in _JSON_TYPES else describe(item, arrays, (*keys, key))

    def by_name(items: Mapping[Any, Any]) -> dict[str, Any]:
        if others := [key for key in items if not isinstance(key, str)]:
            raise TypeError(f"{place()} has the key {others[0]!r}, but keys must be strings")
        return {key: inner(key, item) for key, item in items.items()}

    if len(keys) >= _MOST_LEVELS:
        raise ValueError(f"value holds itself, or is nested over {_MOST_LEVELS} levels deep")
    match value:
        case np.bool_() | np.number() | np.datetime64() | complex():
            number = np.asarray(value)
            return {"scalar": {"dtype": number.dtype.str, "hex": number.tobytes().hex()}}
        case None | str() | int() | float():
            return value
        case np.ndarray():
            if hasattr(value, "mask"):
                raise TypeError(f"{place()} is a masked array; save its data and its mask apart")
            if value.dtype.kind not in _ARRAY_KINDS:
                raise TypeError(
                    f"{place()} has dtype {value.dtype}, but must hold numbers or fixed-width text"
                )
            array = value.view(np.ndarray)  # a view keeps its shape, whatever happens to `value`
            arrays.append(array)
            layout = {"dtype": array.dtype.str, "shape": array.shape}
            return {"array": {"number": len(arrays) - 1, **layout}}
        case _ if type(value) in _MODELS:
            return {type(value).__name__: by_name(value.__getstate__())}
        case _ if type(value) in _NAMED_TUPLES:
            return {type(value).__name__: by_name(value._asdict())}
        case CodeTree() if type(value) is CodeTree:
            if value.is_balanced:
                return {"CodeTree.balanced": {"num_classes": value.num_classes}}
            return {"CodeTree.from_links": by_name({"links": value.links})}
        case Mapping():
            return {"dict": by_name(value)}
        case list() | tuple():
            items = [inner(i, item) for i, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
    kind = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
    advice = "; convert it with numpy.asarray" if hasattr(value, "__array__") else ""
    raise TypeError(
        f"{place()} is a {kind}, but save takes only seqkern's own models and trees, arrays, "
        f"strings, numbers, None, and dicts, lists and tuples of them{advice}"
    )


def rebuild(node: Any, reader: Reader, level: int) -> Any:
    """Undo describe() for a node that is nested `level` deep."""

    def inner(item: Any) -> Any:
        return item if type(item) in _JSON_TYPES else rebuild(item, reader, level + 1)

    if level >= _MOST_LEVELS:
        raise altered(f"its value is nested over {_MOST_LEVELS} levels deep")
    match node:
        case list():
            return [inner(item) for item in node]
        case dict() if len(node) == 1:
            ((kind, content),) = node.items()
        case dict():
            raise altered("its value has a part of no single kind")
        case _:
            return node
    match kind, content:
        case "dict", dict():
            return {key: inner(item) for key, item in content.items()}
        case "tuple", list():
            return tuple(map(inner, content))
        case "array" | "scalar", _:
            array = _rebuild_array(content, reader)
            return array if kind == "array" else array[()]
        case _, dict():
            return _build(kind, {key: inner(item) for key, item in content.items()}, reader)
    raise altered(f"its value has a malformed {kind!r}")


def _rebuild_array(content: Any, reader: Reader) -> Array:
    try:
        dtype = np.dtype(str(content["dtype"]))
        if dtype.kind not in _ARRAY_KINDS or not dtype.itemsize:
            raise TypeError(f"dtype {dtype}")
        if "hex" in content:
            array = np.frombuffer(bytes.fromhex(content["hex"]), dtype).reshape(())
        else:
            shape = [operator.index(size) for size in content["shape"][: _MOST_AXES + 1]]
            array = reader.array(content["number"], dtype, shape)
    except BadFileError:
        raise
    except (KeyError, OverflowError, SyntaxError, TypeError, ValueError) as error:
        raise altered(f"it describes an impossible array ({error})") from None
    return array if dtype.isnative else array.astype(dtype.newbyteorder("="))


def _build(kind: str, arguments: dict[str, Any], reader: Reader) -> Any:
    """Make the model, tree or named tuple called `kind`, within the reader's memory limit."""
    if kind not in _BUILDERS:
        raise newer(f"it holds a {kind!r}, which this one lacks")
    builder = _BUILDERS[kind]
    if builder not in _NAMED_TUPLES:
        reader.spend(_bytes_taken(arguments))
    try:
        return builder(**arguments)
    except (IndexError, OverflowError, TypeError, ValueError) as error:
        if unknown := arguments.keys() - inspect.signature(builder).parameters:
            raise newer(f"its {kind} has the option {min(unknown)!r}") from None
        raise altered(f"its {kind} is invalid ({error})") from None


def _bytes_taken(arguments: Mapping[str, Any]) -> int:
    """Estimate the memory of a model that is made of these arguments."""
    if "table" in arguments and isinstance(model := arguments.get("model"), _EMBEDDABLE):
        first = getattr(model, "layers", [model])[0]
        gates = [len(each.weights[0]) for each in (first if isinstance(first, tuple) else [first])]
        tokens = operator.length_hint(arguments["table"])
        return int(tokens * sum(map(_padded, gates)) * model.dtype.itemsize)
    # A model keeps its weights and a padded copy, and allocates for each row of an empty array too.
    arrays = [each for each in arguments.values() if isinstance(each, np.ndarray) and each.ndim]
    return sum(2 * 8 * _padded(len(a)) * max(1, math.prod(a.shape[1:])) for a in arrays)


def _padded(count: int) -> int:
    return -(-count // _WIDEST_VECTOR) * _WIDEST_VECTOR
