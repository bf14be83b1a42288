from seqkern._base.status cimport Status
from seqkern._engine.rnn.backward cimport Backward
from seqkern._engine.rnn.cell cimport Cell
from seqkern._engine.rnn.forward_pass cimport Forward
from seqkern._engine.rnn.layer cimport Layer

# Levels of one layer, or of two side by side, each level feeding the next. All layers have states
# of the same widths.
cdef struct Stack:
    const Layer* layers
    Py_ssize_t layer_count
    const int* level_widths  # how many layers each level has
    Py_ssize_t level_count

cdef Py_ssize_t saved_numbers(const Cell* cell, Py_ssize_t rows) noexcept nogil
cdef Status run_stack(const Stack* stack, const Forward* whole) noexcept nogil
cdef Status run_stack_backward(const Stack* stack, const Backward* whole) noexcept nogil
