# Reads the arguments that are single numbers, flags or names.

import contextlib
import numbers
import operator

from cpython.long cimport PyLong_AsLongAndOverflow
from libc.math cimport INFINITY

cdef tuple PRECISIONS = ("full", "int16", "int8")
ACTIVATIONS = ("identity", "sigmoid", "tanh", "relu")
cdef dict ACTIVATION_NUMBERS = {name: number for number, name in enumerate(ACTIVATIONS)}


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
    if isinstance(value, str):
        if value in ACTIVATION_NUMBERS:
            return ACTIVATION_NUMBERS[value]
    elif numbered and isinstance(value, numbers.Integral) and type(value) is not bool:
        if 0 <= value < len(ACTIVATIONS):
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
    if value is None:
        return INFINITY
    if not isinstance(value, numbers.Real) or type(value) is bool or not value > 0:
        raise ValueError(f"preactivation_clip must be a positive number or None, not {value!r}")
    return INFINITY if value > sys.float_info.max else value


cdef int read_precision(value) except -1:
    if not isinstance(value, str) or value not in PRECISIONS:
        raise ValueError(f"precision must be one of {PRECISIONS}, not {value!r}")
    return PRECISIONS.index(value)
