"""Turns what users pass into arrays and values that the engine can trust.

In `_bind`, an array's `kind` is its NumPy type number, such as NPY_FLOAT32, and `name` is what an
error message calls the argument.
"""

import contextlib
import numbers
import operator
import re
import sys

import numpy as np

cimport numpy as cnp
from cpython.long cimport PyLong_AsLongAndOverflow
from libc.math cimport INFINITY
from libc.stdint cimport INT64_MAX
from numpy cimport NPY_FLOAT64, NPY_INT64

from seqkern._engine.ragged.indices cimport first_outside
from seqkern._simd.cell_table cimport RELU

cnp.import_array()


cdef extern from "numpy/arrayobject.h":
    object private_view "PyArray_View"(ndarray array, void* dtype, void* type)

PRECISIONS = ("full", "int16", "int8")
ACTIVATIONS = ("identity", "sigmoid", "tanh", "relu", "hard_sigmoid")
cdef dict ACTIVATION_NUMBERS = {name: number for number, name in enumerate(ACTIVATIONS)}


cpdef int refuse_masked(value, str name) except -1:
    """Raise if `value` is a masked array, or holds one in lists or tuples at any depth."""
    masked = sys.modules.get("numpy.ma")  # without that import, no masked array exists
    level = [value]
    while masked is not None:
        kinds = set(map(type, level))
        if any([issubclass(kind, masked.MaskedArray) for kind in kinds]):
            raise TypeError(f"{name} is or holds a masked array, whose mask would be lost; "
                            "pass its filled() values")
        if not any([issubclass(kind, (list, tuple)) for kind in kinds]):
            break
        level = [item for part in level if isinstance(part, (list, tuple)) for item in part]
    return 0


cdef int refuse_results(value, str name) except -1:
    """Raise if `value` is one of our named tuples, or a PackedSequence, in place of an array.

    NumPy would stack the arrays of a Ragged, say, whenever their shapes happened to agree.
    """
    if isinstance(value, tuple) and type(value).__module__.startswith("seqkern."):
        raise TypeError(f"{name} is a whole {type(value).__name__}({', '.join(value._fields)}); "
                        "pass one of its fields, or unpack it with *")
    if isinstance(value, tuple) and type(value).__name__ == "PackedSequence":
        raise TypeError(f"{name} is a PackedSequence; make it a ragged batch with "
                        f"unpad(*pad_packed_sequence({name}, batch_first=True))")
    return 0


cdef ndarray fit_integers(value, ndarray array, str name, too_large):
    """Make int64 of a list of integers that NumPy has turned into the floats or objects `array`.

    NumPy does that when they share no integer type. If any is not an integer, return `array`.
    """
    items = np.asarray(value, object)
    if not all([isinstance(item, (int, np.integer)) for item in items.flat]):
        return array
    for position, item in enumerate(items.flat):
        if abs(int(item)) > INT64_MAX:
            raise too_large(f"{entry(items, name, position)} is too large")
    return items.astype(np.int64)


cdef object widened(value):
    """Convert a tensor of bfloat16 or float8 to float32, and return anything else unchanged.

    NumPy lacks those types, and float32 holds their values exactly.
    """
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, getattr(torch, "Tensor", ())):
        if value.is_floating_point() and value.element_size() < 4 and value.dtype != torch.float16:
            return value.float()
    return value


cdef ndarray as_array(value, str name, too_large=None):
    """Convert `value` to a view that only we hold, so its shape and type stay as checked.

    Where integers are wanted, `too_large` is the error for one past 64 bits.
    """
    return private_view(callers_array(value, name, too_large), NULL, NULL)


cdef ndarray callers_array(value, str name, too_large=None):
    """Convert `value` to an array, which may be the caller's own object.

    This is quicker than as_array(), but other code may reshape the array whenever Python runs.
    """
    cdef ndarray array
    if cnp.PyArray_CheckExact(value):
        array = <ndarray>value
    else:
        refuse_results(value, name)
        try:
            array = np.asarray(widened(value))
        except ValueError as error:
            raise ValueError(f"{name} is not one rectangular array; concat() makes a ragged batch "
                             f"of sequences. NumPy says: {error}") from None
        except RuntimeError as error:  # a tensor that needs detach()
            raise TypeError(f"{name} cannot become an array: {error}") from None
        refuse_masked(value, name)
        if too_large and isinstance(value, (list, tuple, int)) and array.dtype.kind in "fO":
            array = fit_integers(value, array, name, too_large) if array.size else array
    if not cnp.PyArray_ISNUMBER(array) and (<object>array).dtype.hasobject:
        iterable = array.ndim == 0 and array is not value and hasattr(value, "__iter__")
        raise TypeError(f"{name} has dtype {array.dtype}, which holds Python objects"
                        + (f"; make a list of the {type(value).__name__}" if iterable else ""))
    return array


cdef ndarray as_plain(ndarray array):
    """Put an array in C order and native byte order, which is enough for loops that only copy."""
    if is_plain(array):
        return array
    return np.asarray(array, native_dtype(array), order="C")


cdef ndarray converted(ndarray array, int kind):
    """Cast an array to type `kind`, aligned and in C order. This is the slow path of as_type()."""
    try:
        return cnp.PyArray_FROM_OTF(array, kind, cnp.NPY_ARRAY_IN_ARRAY | cnp.NPY_ARRAY_FORCECAST)
    except ValueError:  # as in new_array(); a broadcast array can be that large
        raise MemoryError(f"cannot convert an array of shape {shape_of(array)}") from None


cdef int arithmetic_type(ndarray array, str name) except -1:
    """Choose the float type that `array` computes in, or raise unless it holds real numbers."""
    cdef int kind = cnp.PyArray_TYPE(array)
    if kind == NPY_FLOAT32 or kind == cnp.NPY_FLOAT16:
        return NPY_FLOAT32
    if cnp.PyArray_ISNUMBER(array) and not cnp.PyArray_ISCOMPLEX(array):
        return NPY_FLOAT64
    if cnp.PyArray_ISUSERDEF(array) and np.can_cast(array.dtype, np.float32):  # bfloat16
        return NPY_FLOAT32
    raise TypeError(f"{name} must hold real numbers, not {array.dtype}")


cdef int common_type(ndarray first, str first_name, ndarray second, str second_name) except -1:
    """Choose the wider of two arrays' arithmetic types. NPY_FLOAT64 is the larger number."""
    return max(arithmetic_type(first, first_name), arithmetic_type(second, second_name))


cdef ndarray as_real(ndarray array, str name, int kind):
    """Convert an array to the float type `kind`, or raise unless it holds real numbers."""
    arithmetic_type(array, name)
    return as_type(array, kind)


cdef str entry(ndarray array, str name, Py_ssize_t position):
    """Describe the item at a flat position for a message, as in 'index[3, 1] = 7'."""
    where = np.unravel_index(position, shape_of(array))
    brackets = f"[{', '.join(map(str, where))}]" if where else ""
    return f"{name}{brackets} = {array[where]}"


cdef ndarray as_integers(ndarray array, str name, too_large):
    """Convert integers to int32 or int64. `too_large` is the error for one that fits neither."""
    cdef Py_ssize_t size = cnp.PyArray_ITEMSIZE(array)
    if not cnp.PyArray_ISINTEGER(array):
        # An empty list arrives as float64.
        if cnp.PyArray_SIZE(array) or cnp.PyArray_TYPE(array) != NPY_FLOAT64:
            raise TypeError(f"{name} must hold integers, not {array.dtype}")
    elif cnp.PyArray_ISUNSIGNED(array) and size == 8 and cnp.PyArray_SIZE(array):
        if int(array.max()) > INT64_MAX:
            raise too_large(f"{entry(array, name, array.argmax())} is too large")
    elif size < 4 or size == 4 and cnp.PyArray_ISSIGNED(array):
        return as_type(array, cnp.NPY_INT32)
    return as_type(array, NPY_INT64)


cdef ndarray read_integers(value, str name, too_large):
    return as_integers(as_array(value, name, too_large), name, too_large)


cdef ndarray as_column(ndarray array, str name, str rows, str hint=""):
    """Return the (n,) view of an (n,) or (n, 1) array. `rows` is what a message calls n."""
    if array.ndim == 2 and array.shape[1] == 1:
        return array[:, 0]
    if array.ndim != 1:
        raise ValueError(
            f"{name} must have shape ({rows},) or ({rows}, 1), not {shape_of(array)}{hint}"
        )
    return array


cdef Py_ssize_t find_outside(ndarray integers, int64_t low, int64_t stop) noexcept:
    """Find the flat position of the first integer outside [low, stop), or -1 if there is none."""
    cdef Indices indices = indices_of(integers)
    cdef Py_ssize_t count = cnp.PyArray_SIZE(integers), position
    cdef void* python = release_gil_for(count / 4.0)
    position = first_outside(KERNELS32, indices, count, low, stop)
    take_gil(python)
    return position


cdef int check_range(ndarray integers, str name, int64_t low, int64_t stop, str unit) except -1:
    cdef Py_ssize_t position = find_outside(integers, low, stop)
    if position >= 0:
        raise IndexError(f"{entry(integers, name, position)} is out of range for {stop} {unit}")
    return 0


cdef ndarray checked_copy(ndarray integers, str name, int64_t stop, str unit):
    """Copy integers to int64, and check that they are in [0, stop).

    The check is of the copy, so nothing else can change them after it.
    """
    cdef ndarray copy = cnp.PyArray_FROM_OTF(
        integers, NPY_INT64, cnp.NPY_ARRAY_CARRAY | cnp.NPY_ARRAY_ENSURECOPY
    )
    check_range(copy, name, 0, stop, unit)
    return copy


cdef ndarray own_copy(ndarray converted, ndarray given):
    """Copy `converted`, a conversion of the caller's `given`, unless converting copied it."""
    return converted.copy() if PyArray_BYTES(converted) == PyArray_BYTES(given) else converted


cdef ndarray frozen_copy(ndarray array, str name, int kind):
    """Make a copy that can never be made writable, since its memory belongs to a bytes object."""
    array = as_real(array, name, kind)
    return np.frombuffer(array.tobytes(), array.dtype).reshape(shape_of(array))


cdef double read_number(value, str name) except? -1:
    if type(value) is float:
        return value
    cdef ndarray array = as_real(as_array(value, name), name, NPY_FLOAT64)
    if array.ndim:
        raise ValueError(f"{name} must be a scalar, not of shape {shape_of(array)}")
    return array.item()


cdef object read_integer(value, str name):
    if type(value) is int:
        return value
    if not isinstance(value, (bool, np.bool_)):
        with contextlib.suppress(TypeError):
            return operator.index(value)
    raise TypeError(f"{name} must be an integer, not {value!r}")


cdef int read_axis(value, int ndim) except -1:
    cdef int overflow
    value = read_integer(value, "axis")
    cdef long axis = PyLong_AsLongAndOverflow(value, &overflow)
    if overflow or not -ndim <= axis < ndim:
        raise np.exceptions.AxisError(value, ndim)
    return axis + ndim if axis < 0 else axis


cpdef int read_activation(value, str name, bint numbered) except -1:
    """Return the number of a named activation. If `numbered`, accept Paddle's numbers too."""
    if isinstance(value, str):
        if value in ACTIVATION_NUMBERS:
            return ACTIVATION_NUMBERS[value]
    elif numbered and isinstance(value, numbers.Integral) and type(value) is not bool:
        if 0 <= value <= RELU:
            return value
    numbers_too = ", or its number from 0 to 3" if numbered else ""
    raise ValueError(f"{name} must be one of {ACTIVATIONS}{numbers_too}, not {value!r}")


cpdef bint read_flag(value, str name) except -1:
    if value is True or value is False:
        return value
    # Any other object has a truth value too, but "False" must not mean True.
    if isinstance(value, (numbers.Integral, np.bool_, np.ndarray)) and np.ndim(value) == 0:
        if value == 0 or value == 1:
            return value
    raise ValueError(f"{name} must be True or False, not {value!r}")


cdef double read_clip(value) except -1:
    """Read preactivation_clip. None becomes infinity."""
    if value is None:
        return INFINITY
    if not isinstance(value, numbers.Real) or type(value) is bool or not value > 0:
        raise ValueError(f"preactivation_clip must be a positive number or None, not {value!r}")
    try:
        return value
    except OverflowError:  # an integer past the largest float
        return INFINITY


cdef int read_precision(value) except -1:
    if not isinstance(value, str) or value not in PRECISIONS:
        hint = ""
        if re.search("float|fp|half|single|double", str(value).lower()):
            hint = "; write precision='full', which computes in the weights' float32 or float64"
        raise ValueError(f"precision must be one of {PRECISIONS}, not {value!r}{hint}")
    return PRECISIONS.index(value)


def int64_copy(value, str name, too_large):
    return np.array(read_integers(value, name, too_large), np.int64, order="C")
