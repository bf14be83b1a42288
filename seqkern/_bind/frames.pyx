"""Runs a frame plan on one frame's named arrays, or on the rows of many streams."""

import math

import numpy as np

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t
from libc.string cimport memcmp
from numpy cimport NPY_FLOAT32, PyArray_BYTES, ndarray

from seqkern._base.status cimport Status
from seqkern._bind.arguments cimport (
    as_array,
    as_integers,
    as_real,
    as_type,
    checked_copy,
    int64_data,
    read_integers,
    release_gil_for,
    shape_of,
    take_gil,
)
from seqkern._bind.plans cimport BoundPlan
from seqkern._bind.results cimport (
    FLOAT32,
    Shape,
    append,
    as_real_target,
    as_tuple,
    check_apart,
    extend,
    has_shape,
    new_array,
    raise_for,
)
from seqkern._engine.frames.steps cimport Outcome, Port
from seqkern._engine.frames.streams cimport run_frame, run_frames

cnp.import_array()

# Up to this many rows, backing up a state for each is quicker than finding the distinct streams.
cdef Py_ssize_t FEW_ROWS = 32


def shapes_of_arrays(dict feeds not None):
    """Get the feeds' names and shapes as a set, or None unless all are arrays in native order."""
    for array in feeds.values():
        if not cnp.PyArray_Check(array) or not cnp.PyArray_ISNOTSWAPPED(array):
            return None
    return frozenset([(name, array.shape) for name, array in feeds.items()])


@cython.final
cdef class FrameTensor:
    """One frame's input or output."""

    cdef str name
    cdef cnp.dtype dtype
    cdef Shape shape
    cdef Py_ssize_t size
    cdef ndarray value  # of an input: the one that it was planned with

    def __cinit__(self, str name, dtype, shape, value=None):
        self.name, self.dtype, self.size = name, np.dtype(dtype), math.prod(shape)
        self.value = None if value is None else np.array(value, dtype, order="C").reshape(shape)
        for size in shape:
            append(&self.shape, size)

    cdef bint describes(self, given) except -1:
        """True if `given` is an array of this tensor's shape and dtype."""
        if not cnp.PyArray_Check(given) or not has_shape(given, &self.shape):
            return False
        return (<ndarray>given).descr is self.dtype or (<ndarray>given).descr == self.dtype

    cdef bint holds(self, given) except -1:
        """True if `given` has this tensor's shape and dtype, and the bits it was planned with."""
        if not self.describes(given):
            return False
        cdef ndarray plain = as_type(given, self.dtype.type_num)
        return 0 == memcmp(
            PyArray_BYTES(plain), PyArray_BYTES(self.value), cnp.PyArray_NBYTES(self.value)
        )

    cdef ndarray new_result(self, Py_ssize_t rows):
        """Allocate a float32 result for `rows` frames. For -1, it has no axis of rows."""
        cdef Shape shape
        if rows < 0:
            return new_array(&self.shape, FLOAT32)
        shape.ndim, shape.dims[0] = 1, rows
        extend(&shape, self.shape.dims, self.shape.ndim)
        return new_array(&shape, FLOAT32)

    cdef object in_own_type(self, ndarray result):
        """Convert a float32 result to this tensor's dtype.

        For any dtype but float32, numbers that are not finite become 0.
        """
        if self.dtype.type_num == NPY_FLOAT32:
            return result
        if np.isfinite(result).all():
            return result.astype(self.dtype)
        return np.nan_to_num(result, False, 0, 0, 0).astype(self.dtype)

    cdef ndarray read_rows(self, ndarray given, Py_ssize_t rows):
        """Convert an input of many frames to float32."""
        cdef tuple own = shape_of(self.value), shape = shape_of(given)
        if shape[:1] != (rows,) or without_ones(shape[1:]) != without_ones(own):
            if rows or shape != (0,):  # an empty list has no other axes
                raise ValueError(
                    f"{self.name!r} must have shape {(rows, *own)}, with a row for each of "
                    f"streams, not {shape}; its other axes of size 1 may be left out"
                )
        if self.dtype.kind == b"f":
            return as_real(given, self.name, NPY_FLOAT32)
        if self.dtype.kind != b"b":
            given = as_integers(given, self.name, OverflowError)
            if self.dtype.itemsize < 4 or self.dtype.kind == b"u":  # the plan checks wider ones
                limits = np.iinfo(self.dtype)
                if given.min(initial=0) < limits.min or given.max(initial=0) > limits.max:
                    raise OverflowError(f"{self.name} has numbers that {self.dtype} cannot hold")
        elif not cnp.PyArray_ISBOOL(given) and rows:
            raise TypeError(f"{self.name} must hold booleans, not {given.dtype}")
        return as_type(given, NPY_FLOAT32)


cdef list without_ones(tuple shape):
    return [size for size in shape if size != 1]


cdef inline Port port_of(ndarray array, Py_ssize_t stride) noexcept:
    return Port(data=<float*>PyArray_BYTES(array), stride=stride, row_of_frame=NULL)


cdef Port* new_ports(BoundPlan bound) except NULL:
    cdef Port* ports = <Port*>PyMem_Malloc((len(bound.port_sizes) + 1) * sizeof(Port))
    if ports == NULL:
        raise MemoryError
    return ports


@cython.final
cdef class FrameRunner:
    """Gives a plan's ports their names and shapes: the inputs, the outputs, and then the state.

    `inputs` and `fixed` map names to the arrays that the plan was made for. The plan reads
    `inputs`, and is valid only for the very values in `fixed`. `outputs` are (name, dtype, shape).
    `complaints` maps a lookup's step to the message for an index out of range.
    """

    cdef BoundPlan bound
    cdef list inputs, fixed, outputs
    cdef dict output_numbers, complaints
    cdef Py_ssize_t state_size

    def __cinit__(
        self, BoundPlan bound not None, dict inputs, dict fixed, outputs, Py_ssize_t state_size,
        dict complaints,
    ):
        self.bound, self.state_size, self.complaints = bound, state_size, complaints
        self.inputs = [FrameTensor(name, a.dtype, a.shape, a) for name, a in inputs.items()]
        self.fixed = [FrameTensor(name, a.dtype, a.shape, a) for name, a in fixed.items()]
        self.outputs = [FrameTensor(*output) for output in outputs]
        self.output_numbers = {(<FrameTensor>each).name: i for i, each in enumerate(self.outputs)}
        sizes = [(<FrameTensor>each).size for each in self.inputs + self.outputs]
        if bound.port_sizes != (*sizes, state_size) or bound.inputs != len(inputs):
            raise ValueError("the plan has other ports than these")

    def with_defaults(self, dict feeds not None):
        """Make a runner of the same plan that takes from `feeds` any input that a call omits."""
        cdef FrameTensor each
        return FrameRunner(
            self.bound, {each.name: feeds[each.name] for each in self.inputs},
            {each.name: each.value for each in self.fixed},
            [(each.name, each.dtype, as_tuple(&each.shape)) for each in self.outputs],
            self.state_size, self.complaints,
        )

    def fixed_names(self):
        return [(<FrameTensor>each).name for each in self.fixed]

    def fits(self, dict feeds not None):
        """True if the feeds are just the planned arrays: names, types, shapes and fixed values."""
        cdef FrameTensor tensor
        if len(feeds) != len(self.inputs) + len(self.fixed):
            return False
        for tensor in self.inputs:
            if not tensor.describes(feeds.get(tensor.name)):
                return False
        for tensor in self.fixed:
            if not tensor.holds(feeds.get(tensor.name)):
                return False
        return True

    def run(self, names, dict feeds not None):
        """Compute the outputs of those names, or all, from feeds that fit a plan with no state.

        Returns None for names that are not outputs, an index out of range, an input that is not
        finite, or an output that is NaN.
        """
        cdef list arrays = [], numbers = None
        cdef FrameTensor tensor
        cdef Py_ssize_t first_output = len(self.inputs), i
        if self.state_size:
            raise ValueError("a plan with a state runs by step_streams")
        if names is not None and not (isinstance(names, (list, tuple)) and not names):
            numbers = self.numbers_of(names)
            if not numbers:
                return None
        for tensor in self.inputs:
            given = feeds.get(tensor.name)
            if not tensor.describes(given):
                return None
            arrays.append(as_type(given, NPY_FLOAT32))
        for tensor in self.outputs:
            arrays.append(tensor.new_result(-1))
        cdef Outcome outcome
        cdef Port* ports = new_ports(self.bound)
        for i in range(len(arrays)):
            ports[i] = port_of(arrays[i], 0)
        cdef void* python = release_gil_for(self.bound.plan.nanoseconds)
        cdef Status status = run_frame(&self.bound.plan, ports, &outcome)
        take_gil(python)
        PyMem_Free(ports)
        raise_for(status)
        if outcome.is_tainted or outcome.failure >= 0:
            return None
        cdef list results = [
            (<FrameTensor>self.outputs[i]).in_own_type(arrays[first_output + i])
            for i in range(len(self.outputs))
        ]
        return results if numbers is None else [results[number] for number in numbers]

    cdef list numbers_of(self, names):
        """List the places of the named outputs, or [] unless `names` lists distinct outputs."""
        if not isinstance(names, (list, tuple)):
            return []
        numbers = [self.output_numbers.get(name) if isinstance(name, str) else None
                   for name in names]
        return [] if None in numbers or len(set(numbers)) < len(numbers) else numbers

    cdef ndarray read_states(self, states):
        if cnp.PyArray_Check(states) and states.size == 0:  # np.tile() leaves that read-only
            states = states.copy()
        cdef ndarray array = as_real_target(states, "states")
        if cnp.PyArray_TYPE(array) != NPY_FLOAT32:
            raise TypeError(f"states must have dtype float32, not {array.dtype}")
        if array.ndim != 2 or array.shape[1] != self.state_size:
            raise ValueError(
                f"states must have shape (streams, {self.state_size}), not {shape_of(array)}"
            )
        return array

    cdef int check_others(self, dict given, Py_ssize_t rows) except -1:
        """Check that each given input that the plan does not read has its fixed value."""
        cdef dict fixed = {(<FrameTensor>each).name: each for each in self.fixed}
        cdef list names = [(<FrameTensor>each).name for each in self.inputs]
        cdef FrameTensor tensor
        for name in given.keys() - set(names):
            if name not in fixed:
                raise ValueError(f"inputs has {name!r}, but a step takes only {names + [*fixed]}")
            tensor, array = fixed[name], as_array(given[name], name)
            if shape_of(array) != shape_of(tensor.value):
                tensor.read_rows(array, rows)
            if (array.reshape(-1, tensor.size or 1) != tensor.value.ravel()).any():
                raise ValueError(
                    f"{name!r} decides the model's shapes or branches, so it must stay "
                    f"{tensor.value.tolist()} as in feeds; make another model for other values"
                )
        return 0

    def step_streams(self, dict inputs not None, states, streams):
        """Check the arguments of StreamingModel.step_streams, and do what it says."""
        cdef ndarray stored = self.read_states(states), array
        cdef ndarray chosen = read_integers(streams, "streams", IndexError)
        if chosen.ndim != 1:
            raise ValueError(f"streams must have shape (rows,), not {shape_of(chosen)}")
        chosen = checked_copy(chosen, "streams", stored.shape[0], "streams")
        cdef Py_ssize_t rows = chosen.shape[0], read = 0, i
        cdef list arrays = [], strides = []
        cdef FrameTensor tensor
        for tensor in self.inputs:
            if tensor.name in inputs:
                array = as_array(inputs[tensor.name], tensor.name)
                check_apart(stored, "states", array, tensor.name)
                arrays.append(tensor.read_rows(array, rows))
                strides.append(tensor.size)
                read += 1
            else:
                arrays.append(as_type(tensor.value, NPY_FLOAT32))
                strides.append(0)
        if read < len(inputs):
            self.check_others(inputs, rows)
        for tensor in self.outputs:
            arrays.append(tensor.new_result(rows))
            strides.append(tensor.size)
        if rows:
            self.advance(arrays, strides, stored, chosen)
        return {
            tensor.name: tensor.in_own_type(arrays[len(self.inputs) + i])
            for i, tensor in enumerate(self.outputs)
        }

    cdef int advance(self, list arrays, list strides, ndarray states, ndarray streams) except -1:
        """Run the frames, whose inputs and outputs are `arrays`.

        If an index is out of range, restore the states and raise. Other errors restore nothing.
        """
        cdef Py_ssize_t rows = streams.shape[0], count = len(arrays), i
        cdef const int64_t* places = int64_data(streams)
        cdef int64_t failure = -1
        if self.bound.has_lookups:  # a bad index shows only when other streams have advanced
            named = np.unique(streams) if rows > FEW_ROWS else streams
            before = states[named]
        cdef Port* ports = new_ports(self.bound)
        for i in range(count):
            ports[i] = port_of(arrays[i], strides[i])
        ports[count] = port_of(states, self.state_size)
        ports[count].row_of_frame = places
        cdef void* python = release_gil_for(rows * self.bound.plan.nanoseconds)
        cdef Status status = run_frames(&self.bound.plan, ports, places, rows, &failure)
        take_gil(python)
        PyMem_Free(ports)
        raise_for(status)
        if failure >= 0:
            states[named] = before
            row, step = divmod(failure, self.bound.plan.step_count)
            raise IndexError(f"in row {row}, {self.complaints[step]}")
        return 0
