"""Reads the user's inputs on which to try a model, or makes some up."""

import math
import re
import zipfile
import zlib
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from seqkern._adapter_api import Array
from seqkern.convert._shared import listing
from seqkern.onnx._options import element_type

# Sizes for an open axis, by a word in its name: one sequence, and a second of speech.
_SIZES = {"batch|^[bn]$|channel": 1, "samples": 16000}
_STEPS = 100  # for any other open axis, which is taken to be time
_STATE = re.compile(r"state|cache|hidden|memory|^(in_?)?[hc](\d*|_.*)$", re.IGNORECASE)
_LENGTHS = re.compile(r"(?<![a-z])len(s|gths?)?(?![a-z])", re.IGNORECASE)
_RATE = re.compile(r"^sr$|rate$", re.IGNORECASE)
# An input of so few numbers is a setting, such as a sample rate, and may choose what runs.
_MOST_IN_A_SETTING = 4
_NOISE = ("noise",)


def _dtype_of(wanted: Any) -> np.dtype[Any]:
    if not wanted.type.startswith("tensor("):
        raise ValueError(f"input {wanted.name!r} is a {wanted.type}, and only tensors can be tried")
    return onnx.helper.tensor_dtype_to_np_dtype(element_type(wanted))


def _size_of(dim: int | str | None, holds_steps: bool) -> int:
    """Give an axis's declared size, or guess one from its name."""
    if isinstance(dim, int) and dim > 0:
        return dim
    if not isinstance(dim, str) or dim.startswith("unk__"):  # as tf2onnx calls a nameless axis
        return _STEPS if holds_steps else 1
    return next((n for word, n in _SIZES.items() if re.search(word, dim.lower())), _STEPS)


def _guess_shape(wanted: Any, first: Any) -> tuple[int, ...]:
    # An unnamed axis of an input that is unlike the first, such as a state, is the batch's.
    like_first = wanted.shape == first.shape
    return tuple(_size_of(dim, like_first and i > 0) for i, dim in enumerate(wanted.shape))


def _count_steps(first: Any, shape: tuple[int, ...]) -> int | None:
    """Give the size of the first input's open axis that is not the batch's, if it has just one."""
    axes = zip(first.shape, _guess_shape(first, first), shape, strict=False)
    sizes = [size for dim, guess, size in axes if guess > 1 and guess != dim]
    return sizes[0] if len(sizes) == 1 else None


def inputs_cast_to_integers(path: str) -> set[str]:
    """Name the values that the model casts to integers, since Keras takes token ids as floats."""
    nodes = onnx.load(path, format="protobuf", load_external_data=False).graph.node
    whole = onnx.TensorProto.INT32, onnx.TensorProto.INT64
    casts = (node for node in nodes if node.op_type == "Cast")
    return {n.input[0] for n in casts for a in n.attribute if a.name == "to" and a.i in whole}


def _fill(name: str, values: Sequence[str], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Make an array from the words of a --value: one number to repeat, or all of them."""
    words = {"true": "1", "false": "0"}
    try:
        numbers = np.array([words.get(v.lower(), v) for v in values])
        numbers = numbers.astype(int if dtype.kind == "b" else dtype).astype(dtype)
    except (ValueError, OverflowError):
        raise ValueError(f"--value {name}: {','.join(values)} is not of type {dtype}") from None
    if len(values) not in (1, math.prod(shape)):
        raise ValueError(f"--value {name}: {len(values)} numbers do not fill the shape {shape}")
    return np.resize(numbers, shape)


def _is_setting(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    return math.prod(shape) <= _MOST_IN_A_SETTING and (
        dtype.kind != "f" or len(shape) < 2 or max(shape) == 1
    )


def _guess_values(
    wanted: Any, first: Any, shapes: Mapping[str, tuple[int, ...]], ids: Container[str]
) -> Sequence[str] | None:
    """Give what --value might have said, or _NOISE, or None if the user must say."""
    name, shape, dtype = wanted.name, shapes[wanted.name], _dtype_of(wanted)
    if dtype.kind in "iu" and _LENGTHS.search(name):
        steps = _count_steps(first, shapes[first.name])
        return [str(steps)] if steps else None
    if dtype.kind == "f" and _STATE.search(name) and shape and name != first.name:
        return ["0"]
    if _is_setting(shape, dtype) or _RATE.search(name):
        return None
    return ["1"] if dtype.kind != "f" or name in ids else _NOISE  # 1 is a valid id and mask


def made_up_inputs(
    inputs: Sequence[Any],
    shapes: Mapping[str, tuple[int, ...]],
    values: Mapping[str, Sequence[str]],
    ids: Container[str],
) -> tuple[dict[str, Array], dict[str, str]]:
    """Make an array for each input, and say what it holds. Raises for what cannot be guessed."""
    if unknown := {*shapes, *values} - set(names := [each.name for each in inputs]):
        raise ValueError(
            f"the model has no input {listing(sorted(unknown))}, only {listing(names)}"
        )
    pairs = (zip(each.shape, shapes.get(each.name, ()), strict=False) for each in inputs)
    sizes = {dim: size for pair in pairs for dim, size in pair if isinstance(dim, str)}
    shapes = {
        each.name: tuple(map(sizes.get, each.shape, _guess_shape(each, inputs[0])))
        for each in inputs
    } | dict(shapes)
    rng, feeds, contents = np.random.default_rng(0), {}, {}
    for wanted in inputs:
        name, shape, dtype = wanted.name, shapes[wanted.name], _dtype_of(wanted)
        given = values.get(name) or _guess_values(wanted, inputs[0], shapes, ids)
        if given is _NOISE:
            feeds[name], contents[name] = np.asarray(rng.standard_normal(shape), dtype), "noise"
        elif given:
            feeds[name], contents[name] = _fill(name, given, shape, dtype), ",".join(given)
    if missing := [name for name in names if name not in feeds]:
        raise ValueError(
            f"cannot guess {listing(missing)}; give --value {missing[0]}=NUMBER, "
            "or --shape if it is an array, or real inputs with --inputs"
        )
    return feeds, contents


def _read_arrays(path: str) -> dict[str, Array]:
    try:
        with open(path, "rb") as file:
            stored = np.load(file, allow_pickle=False)
            return {"arr_0": stored} if isinstance(stored, np.ndarray) else dict(stored)
    except (EOFError, ValueError, zipfile.BadZipFile, zlib.error):
        raise ValueError(f"{path} is not a whole .npz or .npy file of plain arrays") from None


def stored_inputs(inputs: Sequence[Any], defaults: Sequence[Any], path: str) -> dict[str, Array]:
    """Read the inputs from a file: by name, or in order if they were saved without names."""
    arrays, feeds = _read_arrays(path), {}
    if arrays.keys() == {f"arr_{i}" for i in range(len(inputs))}:
        arrays = {each.name: arrays[f"arr_{i}"] for i, each in enumerate(inputs)}
    for wanted in (*inputs, *(each for each in defaults if each.name in arrays)):
        if wanted.name not in arrays:
            raise ValueError(f"{path} has no array {wanted.name!r}, only {listing(arrays)}")
        array, dtype = np.asarray(arrays[wanted.name]), _dtype_of(wanted)
        if not np.can_cast(array.dtype, dtype, "same_kind"):
            raise ValueError(f"{path}: {wanted.name!r} is {array.dtype}, but must be {dtype}")
        # ONNX Runtime's own GRU and LSTM end the process on an empty batch.
        if array.size == 0:
            raise ValueError(f"{path}: {wanted.name!r} is empty, which leaves nothing to time")
        feeds[wanted.name] = array.astype(dtype)
    return feeds
