"""Converts PaddlePaddle's dynamic_gru, and reads the files that hold its parameters."""

import math
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from seqkern._adapter_api import ACTIVATIONS, Activation, Array, read_activation, read_flag
from seqkern.convert._shared import check_shape, errors_in, identify_cell, reset_first, to_array
from seqkern.recurrent import GRU

# By their numbers in Paddle's VarType.
_DTYPES = {0: "?", 1: "<i2", 2: "<i4", 3: "<i8", 4: "<f2", 5: "<f4", 6: "<f8", 20: "u1", 21: "i1"}
# The protobuf keys of TensorDesc's two fields, each followed by a varint.
_TYPE_KEY, _DIMENSION_KEY = 0x08, 0x10
# A type and NumPy's 64 dimensions take at most 11 bytes each.
_LONGEST_DESCRIPTION = 65 * 11


def from_paddle(
    weight: ArrayLike,
    bias: ArrayLike | None,
    fc_weight: ArrayLike,
    fc_bias: ArrayLike | None = None,
    *,
    is_reverse: bool = False,
    gate_activation: Activation | int = "sigmoid",
    activation: Activation | int = "tanh",
    origin_mode: bool = False,
) -> GRU:
    """Convert a ``dynamic_gru`` and the ``fc`` layer that feeds it.

    Parameters
    ----------
    weight : (H, 3H) array_like
    bias : (1, 3H) or (3H,) array_like, or None
        The GRU's parameters, as `seqkern.dynamic_gru` takes them.
    fc_weight : (E, 3H) array_like
    fc_bias : (1, 3H) or (3H,) array_like, optional
    is_reverse, gate_activation, activation, origin_mode
        As in `seqkern.dynamic_gru`. Parameter files do not record them, so copy them from the
        program that built the model.

    Returns
    -------
    GRU

    Examples
    --------
    >>> gru = sk.convert.from_paddle(np.ones((4, 12)), None, np.ones((2, 12)))
    >>> gru.input_size, gru.reset_after, gru.update_keeps_state
    (2, False, False)
    """
    packed, fc = to_array(weight, "weight"), to_array(fc_weight, "fc_weight")
    _, hidden = identify_cell(packed, "weight", gate_axis=1, cells=["GRU"])
    check_shape(fc, "fc_weight", "E", 3 * hidden)
    # The memory holds an (H, 2H) matrix for update and reset, then an (H, H) one.
    gates, candidate = np.split(packed.ravel(), [2 * hidden * hidden])
    recurrent = np.hstack([gates.reshape(hidden, -1), candidate.reshape(hidden, -1)])
    return GRU(
        reset_first(fc.T),
        reset_first(recurrent.T),
        _bias(fc_bias, "fc_bias", hidden),
        _bias(bias, "bias", hidden),
        reset_after=False,
        update_keeps_state=read_flag(origin_mode, "origin_mode"),
        gate_activation=ACTIVATIONS[read_activation(gate_activation, "gate_activation", True)],
        activation=ACTIVATIONS[read_activation(activation, "activation", True)],
        reverse=read_flag(is_reverse, "is_reverse"),
    )


def _bias(value: ArrayLike | None, name: str, hidden: int) -> Array | None:
    if value is None:
        return None
    bias = to_array(value, name)
    check_shape(bias, name, *([1] if bias.ndim == 2 else []), 3 * hidden)
    return reset_first(bias.ravel())


def read_paddle_tensor(path: str | os.PathLike[str]) -> Array:
    """Read one of Paddle's binary parameter files, without Paddle.

    Parameters
    ----------
    path : path-like
        A file with one tensor. Combined files and pickled ``.pdparams`` files are refused.

    Returns
    -------
    ndarray

    Raises
    ------
    ValueError
        If the file is cut short or its header is corrupt. Sizes are checked before any allocation.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> header = bytes(16) + bytes([4, 0, 0, 0, 8, 5, 16, 2])  # float32, of shape (2,)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "fc_0.b_0")
    ...     _ = path.write_bytes(header + np.array([1, 2], "<f4").tobytes())
    ...     sk.convert.read_paddle_tensor(path)
    array([1., 2.], dtype=float32)
    """
    name = os.fspath(path)
    with open(name, "rb") as file, errors_in(f"{name} is not a readable Paddle tensor"):
        size = os.fstat(file.fileno()).st_size
        dtype, shape = _read_header(file, size)
        count, held = math.prod(shape), size - file.tell()
        if (needed := count * dtype.itemsize) != held:
            hint = "is cut short" if held < needed else "may combine several tensors"
            raise ValueError(
                f"{dtype.name} of shape {shape} takes {needed} bytes, "
                f"but {held} follow the header; the file is corrupt or {hint}"
            )
        return np.fromfile(file, dtype, count).reshape(shape)


def _read_header(file: BinaryIO, size: int) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """Read a tensor's type and shape, leaving the file at its data. `size` is the file's."""

    def number(width: int, what: str, most: int) -> int:
        if len(data := file.read(width)) < width:
            raise ValueError(f"it ends within its {what}")
        if (value := int.from_bytes(data, "little")) > most:
            raise ValueError(f"its {what} is {value}, but can be at most {most}")
        return value

    if file.read(1) == b"\x80":
        raise ValueError(
            "it looks like a pickle from paddle.save; open it with paddle.load, "
            "and see from_paddle_state"
        )
    file.seek(0)
    number(4, "version", 0)
    for _ in range(number(8, "count of LoD levels", size // 8)):
        file.seek(number(8, "LoD level's size", size), os.SEEK_CUR)
    number(4, "tensor version", 0)
    length = number(4, "description's size", _LONGEST_DESCRIPTION)
    if len(description := file.read(length)) < length:
        raise ValueError("it ends within its description")
    varints = list(_varints(description))
    keys, values = varints[::2], varints[1::2]
    if len(keys) != len(values) or keys != [_TYPE_KEY] + [_DIMENSION_KEY] * (len(keys) - 1):
        raise ValueError("its description is not a type followed by dimensions")
    if values[0] not in _DTYPES:
        raise ValueError(f"its type number is {values[0]}, not one of {list(_DTYPES)}")
    return np.dtype(_DTYPES[values[0]]), tuple(values[1:])


def _varints(data: bytes) -> Iterator[int]:
    """Decode protobuf's varints, which hold seven bits a byte, lowest first."""
    value = shift = 0
    for byte in data:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            yield value
            value = shift = 0
    if shift:
        raise ValueError("its description ends within a number")
