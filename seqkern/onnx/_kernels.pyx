"""Runs a replaced node: checks its inputs, gets its outputs, and calls the engine.

No `run` takes the GIL. One that fails leaves a status in the call and returns -1.
"""

import math

cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.float cimport FLT_MAX
from libc.stdint cimport int32_t, int64_t
from libc.stdio cimport snprintf
from libc.string cimport memcmp, memcpy, memset

from seqkern._adapter_api cimport (
    BoundDense,
    BoundLayer,
    Convolution,
    DenseLayer,
    Gap,
    Layer,
    Padded,
    States,
    Windows,
    run_convolution,
    run_groups,
    run_padded,
    window_count,
)
from seqkern.onnx._tensors cimport (
    MOST_AXES,
    MOST_INPUTS,
    MOST_OUTPUTS,
    PHRASE_BYTES,
    Tensor,
    check_shape,
    count_of,
    finish,
    keep_apart,
    make_output,
    read_input,
    refuse,
    refuse_shape,
    spell_shape,
)

# The positions of a recurrent operator's inputs and outputs. An LSTM's c follows its h.
cdef enum:
    X_INPUT = 0
    STEPS_INPUT = 1  # sequence_lens, or a mask
    STATE_INPUT = 2
    Y_OUTPUT = 0
    STATE_OUTPUT = 1

GAPS = ("zeros", "last state", "last output")  # what a masked step gives, in the order of Gap


cdef class Kernel:
    """The prepared weights of one node. Any number of sessions and threads may run it at once."""

    cdef int run(self, Call* call) noexcept nogil:
        return refuse(call, "this kernel has no weights")


cdef const DenseLayer* float32_layer(BoundDense bound) except NULL:
    if bound.layer.matrix.kernels.itemsize != sizeof(float):
        raise ValueError("the layer must be float32")
    return &bound.layer


cdef Tensor shape_from(dims) except *:
    cdef Tensor shape
    if len(dims) > MOST_AXES:
        raise ValueError("a shape has more than 64 axes")
    shape.rank = len(dims)
    for axis, size in enumerate(dims):
        shape.dims[axis] = size
    return shape


@cython.final
cdef class DenseKernel(Kernel):
    """Layers side by side, which turn the last axes of an input from `inner` into `outer`.

    `rank` is the one that the input must have, or -1 for any.
    """

    cdef tuple bound
    cdef const DenseLayer** layers
    cdef Py_ssize_t count, rank
    cdef Tensor inner, outer

    def __cinit__(self, tuple groups not None, inner, outer, Py_ssize_t rank):
        self.bound, self.count, self.rank = groups, len(groups), rank
        self.inner, self.outer = shape_from(inner), shape_from(outer)
        self.layers = <const DenseLayer**>PyMem_Calloc(self.count, sizeof(DenseLayer*))
        if self.layers == NULL:
            raise MemoryError()
        for i, bound in enumerate(groups):
            self.layers[i] = float32_layer(<BoundDense?>bound)
            sizes = self.layers[i].matrix.depth, self.layers[i].matrix.width
            if [self.count * size for size in sizes] != [math.prod(inner), math.prod(outer)]:
                raise ValueError("the layers must be alike, and fill those shapes")

    def __dealloc__(self):
        PyMem_Free(self.layers)

    cdef int run(self, Call* call) noexcept nogil:
        cdef char wanted[PHRASE_BYTES]
        cdef Tensor x, y
        if read_input(call, 0, &x):
            return -1
        cdef Py_ssize_t leading = x.rank - self.inner.rank
        if (leading < 0 or 0 <= self.rank != <Py_ssize_t>x.rank
                or leading + self.outer.rank > MOST_AXES
                or memcmp(x.dims + leading, self.inner.dims, self.inner.rank * sizeof(int64_t))):
            spell_shape(wanted, PHRASE_BYTES, b"(rows, " if self.rank == 2 else b"(..., ",
                        self.inner.dims, self.inner.rank)
            return refuse_shape(call, "the input", wanted, &x)
        memcpy(y.dims, x.dims, leading * sizeof(int64_t))
        memcpy(y.dims + leading, self.outer.dims, self.outer.rank * sizeof(int64_t))
        if make_output(call, 0, y.dims, leading + self.outer.rank, &y.data) or keep_apart(call, &x):
            return -1
        return finish(
            call, run_groups(self.layers, self.count, x.data, count_of(x.dims, leading), y.data)
        )


@cython.final
cdef class ConvolutionKernel(Kernel):
    """A layer on windows along the last axis of a (signals, channels, length) input."""

    cdef BoundDense bound
    cdef Windows windows

    def __cinit__(self, BoundDense bound not None, Py_ssize_t steps, Py_ssize_t hop, padding):
        cdef Py_ssize_t before = padding[0], after = padding[1]
        if not (0 < hop <= steps and 0 <= before < steps and 0 <= after < steps):
            raise ValueError("the windows must overlap or meet, and each must touch the signal")
        if float32_layer(bound).matrix.depth % steps:
            raise ValueError("the layer's inputs must be whole steps")
        self.bound = bound
        self.windows = Windows(steps=steps, hop=hop, padding_before=before, padding_after=after)

    cdef int run(self, Call* call) noexcept nogil:
        cdef const Windows* windows = &self.windows
        cdef Py_ssize_t channels = self.bound.layer.matrix.depth // windows.steps
        cdef Py_ssize_t padding = windows.padding_before + windows.padding_after
        cdef Py_ssize_t least = max(1, windows.steps - padding)
        cdef char wanted[PHRASE_BYTES]
        cdef Convolution convolution
        cdef int64_t dims[3]
        cdef Tensor x
        if read_input(call, 0, &x):
            return -1
        if x.rank != 3 or x.dims[1] != channels or x.dims[2] < least:
            snprintf(wanted, sizeof(wanted), "(signals, %zd, %zd or more)", channels, least)
            return refuse_shape(call, "the input", wanted, &x)
        dims[0], dims[1] = x.dims[0], self.bound.layer.matrix.width
        dims[2] = window_count(windows, x.dims[2])
        if make_output(call, 0, dims, 3, <char**>&convolution.y) or keep_apart(call, &x):
            return -1
        convolution.layer, convolution.x = &self.bound.layer, <const float*>x.data
        convolution.signals, convolution.length = x.dims[0], x.dims[2]
        convolution.windows = self.windows
        return finish(call, run_convolution(&convolution))


@cython.final
cdef class RecurrentKernel(Kernel):
    """The float32 directions of a GRU or LSTM node, or the cell of a loop.

    It takes X, the steps that count and the initial states, and gives Y and the final states.
    `inputs` and `outputs` say which of those the node has.

    A node's tensors have ONNX's shapes, but Y is (T, B, 2, H) for two time-major directions:
    the engine writes a row of Y for each row of X. A loop has a `gap`, which is one of GAPS. Its
    shapes have no axis of directions, and its steps come as a (T, B, 1) mask.
    """

    cdef tuple bound
    cdef Layer layers[2]
    cdef Padded settings
    cdef bint is_loop
    cdef bint inputs[MOST_INPUTS]
    cdef bint outputs[MOST_OUTPUTS]

    def __cinit__(
        self, tuple layers not None, inputs, outputs, *, bint batch_first=False,
        bint saturates_nan=False, gap=None,
    ):
        cdef BoundLayer first = layers[0], bound
        self.is_loop = gap is not None
        if len(layers) > 2 - self.is_loop or self.is_loop and batch_first:
            raise ValueError("a node has at most two directions, and a loop one, time-major")
        for i, bound in enumerate(layers):
            if (bound.layer.kernels.itemsize != sizeof(float)
                    or bound.layer.inputs != first.layer.inputs
                    or bound.layer.cell.state_count != first.layer.cell.state_count
                    or bound.weights[1].shape[1] != first.hidden_size
                    or bound.hidden_size != first.hidden_size):
                raise ValueError("the directions must be float32, alike and without a projection")
            self.layers[i] = bound.layer
            self.layers[i].cell.layout.saturates_nan = saturates_nan
            if not self.is_loop:  # ONNX Runtime's nodes always clip, if only to this
                self.layers[i].cell.layout.clip = min(bound.layer.cell.layout.clip, FLT_MAX)
        self.bound, self.inputs, self.outputs = layers, inputs, outputs
        memset(&self.settings, 0, sizeof(Padded))
        self.settings.layers, self.settings.directions = self.layers, len(layers)
        self.settings.batch_first, self.settings.empty_ends_in_zeros = batch_first, not self.is_loop
        self.settings.gap = <Gap><int>GAPS.index(gap or "zeros")

    cdef int read_x(self, Call* call, Padded* p, Tensor* x) noexcept nogil:
        """Read X, check its shape, and note its steps and sequences in `p`."""
        cdef char wanted[PHRASE_BYTES]
        if read_input(call, X_INPUT, x):
            return -1
        if x.rank != 3 or x.dims[2] != p.layers.inputs:
            snprintf(wanted, sizeof(wanted), "(%s, %zd)", <const char*>(
                b"sequences, steps" if p.batch_first else b"steps, sequences"
            ), p.layers.inputs)
            return refuse_shape(call, "X", wanted, x)
        p.steps, p.sequences = x.dims[p.batch_first], x.dims[1 - p.batch_first]
        return 0

    cdef int read_steps(self, Call* call, const Padded* p, Tensor* given) noexcept nogil:
        """Read and check a loop's mask, or a node's sequence_lens."""
        cdef int64_t[3] dims = [p.steps, p.sequences, 1]
        cdef char text[PHRASE_BYTES]
        cdef Py_ssize_t sequence, length
        if read_input(call, STEPS_INPUT, given):
            return -1
        if self.is_loop:
            return check_shape(call, "the mask", given, dims, 3)
        if check_shape(call, "sequence_lens", given, dims + 1, 1):
            return -1
        for sequence in range(p.sequences):
            length = (<const int32_t*>given.data)[sequence]
            if not 0 <= length <= p.steps:
                snprintf(text, sizeof(text), "sequence_lens[%zd] is %zd, but must be from 0 to %zd",
                         sequence, length, p.steps)
                return refuse(call, text)
        return 0

    cdef int find_state(self, Call* call, Padded* p, int state, Tensor* given) noexcept nogil:
        """Read one initial state and make the final one, where the node has them.

        Each is (D, B, H), or (B, D, H) if batch first, or (B, H) for a loop.
        """
        cdef Py_ssize_t hidden = p.layers.cell.layout.hidden, size = hidden * sizeof(float)
        cdef States layout = States(NULL, <size_t>p.sequences * size, size, NULL)
        cdef int64_t[3] dims = [p.directions, p.sequences, hidden]
        if p.batch_first:
            dims[0], dims[1] = p.sequences, p.directions
            layout.layer_stride, layout.stride = size, p.directions * size
        p.initial[state] = p.final[state] = layout
        if self.inputs[STATE_INPUT + state] and (
            read_input(call, STATE_INPUT + state, given) or check_shape(
                call, b"initial_c" if state else b"initial_h", given, dims + self.is_loop,
                3 - self.is_loop,
            )
        ):
            return -1
        return self.outputs[STATE_OUTPUT + state] and make_output(
            call, STATE_OUTPUT + state, dims + self.is_loop, 3 - self.is_loop, &p.final[state].data
        )

    cdef int make_y(self, Call* call, Padded* p, const Tensor* x) noexcept nogil:
        cdef int64_t[4] dims = [x.dims[0], x.dims[1], p.directions, p.layers.cell.layout.hidden]
        if self.is_loop:
            dims[2] = dims[3]
        elif p.directions == 1 and not p.batch_first:
            dims[1], dims[2] = 1, p.sequences
        return make_output(call, Y_OUTPUT, dims, 4 - self.is_loop, &p.y)

    cdef int run(self, Call* call) noexcept nogil:
        cdef Padded p = self.settings
        cdef Tensor given[MOST_INPUTS]
        cdef int i
        if self.read_x(call, &p, given + X_INPUT):
            return -1
        if self.inputs[STEPS_INPUT] and self.read_steps(call, &p, given + STEPS_INPUT):
            return -1
        for i in range(p.layers.cell.state_count):
            if self.find_state(call, &p, i, given + STATE_INPUT + i):
                return -1
        if self.outputs[Y_OUTPUT] and self.make_y(call, &p, given + X_INPUT):
            return -1
        for i in range(STATE_INPUT + p.layers.cell.state_count):
            if i != X_INPUT and not self.inputs[i]:
                given[i].data = NULL
            elif keep_apart(call, given + i):
                return -1
        p.x = given[<int>X_INPUT].data
        if self.is_loop:
            p.mask = <const int32_t*>given[<int>STEPS_INPUT].data
        else:
            p.lengths = <const int32_t*>given[<int>STEPS_INPUT].data
        for i in range(p.layers.cell.state_count):
            p.initial[i].data = given[STATE_INPUT + i].data
        return finish(call, run_padded(&p))
