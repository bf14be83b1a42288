"""Inputs on which to try a model: the user's, or made up."""

import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from seqkern._types import Array
from seqkern.convert._shared import listing

# Sizes for an open axis, by a word in its name: one sequence, and a second of speech.
_SIZES = {"batch|^[bn]$|channel": 1, "samples": 16000}
_STEPS = 100


def _dtype_of(wanted: Any) -> np.dtype[Any]:
    if not (kind := re.fullmatch(r"tensor\((\w+)\)", wanted.type)):
        raise ValueError(f"input {wanted.name!r} is a {wanted.type}, and only tensors can be tried")
    return onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(kind[1].upper()))


def _size_of(dim: int | str | None, holds_steps: bool) -> int:
    if isinstance(dim, int) and dim > 0:
        return dim
    if not isinstance(dim, str):
        return _STEPS if holds_steps else 1
    return next((n for word, n in _SIZES.items() if re.search(word, dim.lower())), _STEPS)


def random_inputs(inputs: Sequence[Any], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Array]:
    """Normal noise. Integers are 1, a valid id and mask; but lengths are whole sequences."""
    if unknown := shapes.keys() - (names := [each.name for each in inputs]):
        raise ValueError(
            f"the model has no input {listing(sorted(unknown))}, only {listing(names)}"
        )
    rng, feeds = np.random.default_rng(0), {}
    for wanted in inputs:
        # An unnamed axis of an input that is unlike the first, such as a state, is the batch's.
        like_first = wanted.shape == inputs[0].shape
        guessed = tuple(_size_of(dim, like_first and i > 0) for i, dim in enumerate(wanted.shape))
        shape, dtype = shapes.get(wanted.name, guessed), _dtype_of(wanted)
        if dtype.kind == "f":
            feeds[wanted.name] = np.asarray(rng.standard_normal(shape), dtype)
        else:
            feeds[wanted.name] = np.full(
                shape, _STEPS if "len" in wanted.name.lower() else 1, dtype
            )
    return feeds


def _read_arrays(path: str) -> dict[str, Array]:
    try:
        with open(path, "rb") as file:
            stored = np.load(file, allow_pickle=False)
            return {"arr_0": stored} if isinstance(stored, np.ndarray) else dict(stored)
    except (EOFError, ValueError, zipfile.BadZipFile, zlib.error):
        raise ValueError(f"{path} is not a whole .npz or .npy file of plain arrays") from None


def stored_inputs(inputs: Sequence[Any], path: str) -> dict[str, Array]:
    """The arrays of a file: by name, or in order if they were saved without names."""
    arrays, feeds = _read_arrays(path), {}
    if arrays.keys() == {f"arr_{i}" for i in range(len(inputs))}:
        arrays = {each.name: arrays[f"arr_{i}"] for i, each in enumerate(inputs)}
    for wanted in inputs:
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
