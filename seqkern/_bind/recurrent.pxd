cimport cython
cimport numpy as cnp
from numpy cimport ndarray, npy_intp

from seqkern._bind.offsets cimport Offsets
from seqkern._bind.results cimport Shape
from seqkern._engine.ragged.batch cimport Batch
from seqkern._engine.rnn.cell cimport Cell
from seqkern._engine.rnn.forward_pass cimport Forward
from seqkern._engine.rnn.stack cimport Stack
from seqkern._engine.rnn.walk cimport States


@cython.final
cdef class State:
    cdef str name
    cdef ndarray given, array  # the caller's, and its conversion
    cdef States states
    cdef bint shared  # one state serves all sequences


@cython.final
cdef class Call:
    cdef ndarray given_x, x  # the caller's, and its conversion
    cdef Offsets offsets
    cdef Batch batch
    cdef int row_axes  # how many of x's axes count rows
    cdef npy_intp row_dims[2]
    cdef bint batched  # whether the states have an axis of sequences
    cdef tuple initial  # a State or None for each of the cell's state arrays


@cython.final
cdef class Network:
    cdef tuple bound  # the BoundLayers, level by level
    cdef Stack stack
    cdef const Cell* cell
    cdef Py_ssize_t state_layers  # the size of a state's axis of layers, or 0 if it has none
    cdef Py_ssize_t inputs, outputs, vocabulary
    cdef double row_nanoseconds
    cdef bint tokens, reversed  # whether x holds token ids, and whether any layer is reversed
    cdef int kind
    cdef cnp.dtype dtype
    cdef object batch_first, pair_type

    cdef str describe_x(self, tuple forms)
    cdef Call read_x(self, x, tuple forms, str condition=*)
    cdef tuple parts_of(self, state, str name)
    cdef str name_of(self, str name, int index)
    cdef object as_state(self, tuple arrays)
    cdef State read_state(self, value, str name, int index, Py_ssize_t sequences)
    cdef tuple read_states(self, tuple parts, str name, Py_ssize_t sequences)
    cdef Call read_ragged(self, x, offsets)
    cdef bint looks_like_state(self, value) except -1
    cdef Call read_sequences(self, x, offsets, tuple states)
    cdef Batch equal_sequences(self, Call call) except *
    cdef int shape_rows(self, Shape* shape, Call call, Py_ssize_t width) except -1
    cdef int shape_state(self, Shape* shape, int index, bint each, Py_ssize_t sequences) except -1
    cdef ndarray new_y(self, Call call, out)
    cdef ndarray new_state(self, Call call, int index, out=*)
    cdef tuple new_states(self, Call call)
    cdef States whole_states(self, ndarray array, int index, Py_ssize_t sequences) noexcept
    cdef Forward forward_over(self, Call call, ndarray y) noexcept
    cdef void* release_gil(self, Py_ssize_t rows) noexcept
    cdef int execute(self, Call call, ndarray y, tuple final, ndarray saved=*) except -1
    cdef Call read_step(self, x, tuple forms, str name)
    cdef ndarray target_of_step(self, Call call, int index, out)
    cdef ndarray stored_states(self, Call call, int index, value, Py_ssize_t streams)
    cdef Py_ssize_t saved_size(self, Call call) noexcept
