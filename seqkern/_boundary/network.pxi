# Runs cells, alone or stacked, on the caller's arrays.

cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.string cimport memset

from seqkern._loops.batch cimport first_row, sequence_at
from seqkern._loops.gru_forward cimport Forward, run_forward
from seqkern._loops.states cimport States, from_layer
from seqkern._loops.threads cimport thread_limit

# A stack of mixed directions stores rows between its levels, so it takes the batch in groups. A
# group has at least these bytes of one GRU's states, and these sequences for each thread's lanes.
cdef Py_ssize_t GROUP_BYTES = 4 << 20
cdef Py_ssize_t GROUP_SEQUENCES = 128


cdef Forward forward_over(
    const Layer* layers, Py_ssize_t count, Batch batch, ndarray x, int row_axes
) noexcept:
    """A run from zero states that has nothing to write yet."""
    cdef Forward run
    memset(&run, 0, sizeof(run))
    run.layers, run.layer_count, run.batch = layers, count, batch
    run.x, run.x_stride = PyArray_BYTES(x), bytes_from(x, row_axes)
    return run


cdef int forward(const Forward* run) except -1:
    cdef Status status
    with nogil:
        status = run_forward(run)
    return raise_for(status)


cdef States read_states(
    ndarray states, str name, Py_ssize_t layers, Py_ssize_t sequences, Py_ssize_t hidden
) except *:
    """One state per sequence, or one for all. `layers` is 0 if there is no axis for them."""
    cdef int lead = layers > 0
    cdef bint each = states.ndim == lead + 2
    cdef Py_ssize_t size = hidden * cnp.PyArray_ITEMSIZE(states)
    if sequences == 0 and is_blank(states):
        return States(NULL, 0, 0)
    if not (
        (each and states.shape[lead] == sequences or states.ndim == lead + 1)
        and states.shape[states.ndim - 1] == hidden
        and (not lead or states.shape[0] == layers)
    ):
        front = (layers,) if lead else ()
        raise ValueError(f"{name} must have shape {(*front, sequences, hidden)} "
                         f"or {(*front, hidden)}, not {shape_of(states)}")
    return States(PyArray_BYTES(states), size * sequences if each else size, size if each else 0)


cdef inline States dense_states(ndarray states, Py_ssize_t sequences, Py_ssize_t size) noexcept:
    return States(data_of(states), sequences * size, size)


@cython.final
@cython.freelist(4)
@cython.no_gc
cdef class Call:
    """The checked arguments of one call."""

    cdef ndarray given_x, x, given_h0, h0
    cdef Offsets offsets
    cdef Batch batch
    cdef int row_axes  # how many of x's axes count rows
    cdef bint batched  # whether the states have an axis of sequences
    cdef States initial


@cython.final
cdef class Network:
    """Levels of one cell or two side by side, each level feeding the next."""

    cdef tuple cells
    cdef tuple widths
    cdef Layer* layers
    cdef Py_ssize_t count, state_layers, inputs, hidden, state_bytes, outputs, vocabulary
    cdef bint tokens, one_chain, reversed
    cdef int kind
    cdef cnp.dtype dtype

    def __cinit__(self, levels, bint stacked):
        self.cells = tuple([cell for level in levels for cell in level])
        self.widths = tuple([len(level) for level in levels])
        self.count = len(self.cells)
        self.state_layers = self.count if stacked else 0
        self.layers = <Layer*>PyMem_Calloc(self.count, sizeof(Layer))
        if self.layers == NULL:
            raise MemoryError()
        cdef Cell first = self.cells[0]
        self.one_chain = self.count == len(levels)
        for i in range(self.count):
            self.layers[i] = (<Cell?>self.cells[i]).layer
            self.one_chain &= self.layers[i].reverse == first.layer.reverse
            self.reversed |= self.layers[i].reverse
        self.kind, self.dtype = first.kind, dtype_for(first.kind)
        self.tokens, self.vocabulary = first.layer.feed == TOKENS, first.vocabulary
        self.inputs, self.hidden = first.layer.input.panels.depth, first.layer.rule.hidden
        self.state_bytes = self.hidden * first.layer.kernels.itemsize
        self.outputs = self.hidden * self.widths[len(levels) - 1]

    def __dealloc__(self):
        PyMem_Free(self.layers)

    cdef str describe_x(self, tuple forms):
        """Such as '(steps, 8) or (sequences, steps, 8)', for messages."""
        row = () if self.tokens else (str(self.inputs),)
        shapes = [(*form, *row) for form in forms]
        return " or ".join([f"({', '.join(axes)}{',' * (len(axes) == 1)})" for axes in shapes])

    cdef Call read_x(self, x, tuple forms, str condition=""):
        """`forms` names the axes that may count rows, fewest first."""
        cdef Call call = Call.__new__(Call)
        call.given_x = call.x = as_array(x, "x", IndexError if self.tokens else None)
        if self.tokens:
            call.x = as_integers(call.x, "x", IndexError)
            call.row_axes = call.x.ndim
        else:
            if is_blank(call.x) and self.inputs:
                call.x = call.x.reshape(0, self.inputs)
            call.row_axes = call.x.ndim - 1
        if not len(<tuple>forms[0]) <= call.row_axes <= len(<tuple>forms[len(forms) - 1]) or (
            not self.tokens and call.x.shape[call.row_axes] != self.inputs
        ):
            raise ValueError(f"x must have shape {self.describe_x(forms)}{condition}, "
                             f"not {shape_of(call.x)}")
        if self.tokens:
            check_range(call.x, "x", 0, self.vocabulary, "tokens")
        else:
            call.x = as_real(call.x, "x", self.kind)
        return call

    cdef int read_h0(self, Call call, h0, str name) except -1:
        call.given_h0 = as_array(h0, name)
        call.h0 = as_real(call.given_h0, name, self.kind)
        call.initial = read_states(
            call.h0, name, self.state_layers, call.batch.sequences, self.hidden
        )
        return 0

    cdef Call read_sequences(self, x, offsets, h0):
        cdef Call call
        cdef npy_intp* dims
        if offsets is not None:
            call = self.read_x(x, (("rows",),), " when offsets are given")
            if type(offsets) is Offsets:
                call.offsets = offsets
                if call.offsets.batch.rows != call.x.shape[0]:
                    raise ValueError(f"x has {call.x.shape[0]} rows, "
                                     f"but its steps have {call.offsets.batch.rows}")
            else:
                call.offsets = read_offsets(offsets, call.x.shape[0], "x")
            call.batch, call.batched = call.offsets.batch, True
        else:
            call = self.read_x(x, (("steps",), ("sequences", "steps")))
            dims, call.batched = call.x.shape, call.row_axes == 2
            call.batch = Batch(NULL, dims[0] if call.batched else 1, 0, dims[call.batched], NULL)
            call.batch.rows = call.batch.sequences * call.batch.longest
        if h0 is not None:
            self.read_h0(call, h0, "h0")
        return call

    cdef ndarray new_y(self, Call call, out):
        cdef Shape shape
        shape.ndim = 0
        extend(&shape, call.x.shape, call.row_axes)
        append(&shape, self.outputs)
        return output(out, &shape, self.dtype)

    cdef ndarray new_h(self, Call call, out):
        cdef Shape shape
        shape.ndim = 0
        if self.state_layers:
            append(&shape, self.state_layers)
        if call.batched:
            append(&shape, call.batch.sequences)
        append(&shape, self.hidden)
        return output(out, &shape, self.dtype)

    cdef int execute(self, Call call, ndarray y, ndarray h, list saved=None) except -1:
        """`saved` has an array per cell, which gets its lanes."""
        cdef Py_ssize_t size = self.state_bytes
        cdef Forward run = forward_over(self.layers, self.count, call.batch, call.x, call.row_axes)
        run.initial, run.final = call.initial, dense_states(h, call.batch.sequences, size)
        run.y, run.y_stride = data_of(y), size
        if self.one_chain and saved is None:
            return forward(&run)
        if saved is not None or len(self.widths) == 1:
            return self.level_by_level(run, saved)
        cdef Py_ssize_t first = 0, stop, least_rows = GROUP_BYTES // size
        cdef Py_ssize_t least_sequences = GROUP_SEQUENCES * thread_limit()
        if run.batch.step_offsets:
            least_sequences = run.batch.sequences
        while first < run.batch.sequences:
            stop = min(first + least_sequences, run.batch.sequences)
            stop = max(stop, 1 + sequence_at(&run.batch, first_row(&run.batch, first) + least_rows))
            self.run_group(call, run, first, stop)
            first = stop
        return 0

    cdef int run_group(self, Call call, Forward run, Py_ssize_t first, Py_ssize_t stop) except -1:
        """Run some of the sequences as a batch of their own."""
        cdef Py_ssize_t skipped = first_row(&run.batch, first), count = stop - first
        cdef Py_ssize_t rows = first_row(&run.batch, stop) - skipped
        cdef Offsets offsets
        if run.batch.offsets and count < run.batch.sequences:
            offsets = read_offsets(call.offsets.array[first:stop + 1] - skipped, rows, "x")
            run.batch = offsets.batch
        run.batch.sequences, run.batch.rows = count, rows
        run.x += skipped * run.x_stride
        run.final.data += first * run.final.stride
        if run.initial.data:
            run.initial.data += first * run.initial.stride
        if run.y:
            run.y += skipped * self.outputs * self.layers.kernels.itemsize
        return self.level_by_level(run, None)

    cdef int level_by_level(self, Forward whole, list saved) except -1:
        """For cells that cannot share a walk: each level's rows are stored for the next."""
        cdef Py_ssize_t size = self.state_bytes, index = 0, width, side
        cdef ndarray below = None, above = None
        cdef Forward run = whole
        cdef char* y
        run.layer_count = 1
        for width in self.widths:
            y = whole.y
            if index + width < self.count:
                above = new_matrix(run.batch.rows, width * self.hidden, self.dtype)
                y = PyArray_BYTES(above)
            for side in range(width):
                run.layers = &self.layers[index]
                run.initial = from_layer(whole.initial, index)
                run.final = from_layer(whole.final, index)
                run.y, run.y_stride = y + side * size if y else y, width * size
                if saved is not None:
                    run.saved = PyArray_BYTES(saved[index])
                forward(&run)
                check_between_passes()
                index += 1
            below = above  # keeps these rows alive while the next level reads them
            run.x, run.x_stride = data_of(below), width * size
        return 0

    def run(self, x, offsets, h0, out):
        cdef Call call = self.read_sequences(x, offsets, h0)
        cdef ndarray y = self.new_y(call, out), h = self.new_h(call, None)
        if out is not None:
            check_apart(y, "out", call.given_x, "x")
            check_apart(y, "out", call.given_h0, "h0")
            if call.offsets is not None:
                check_apart(y, "out", call.offsets.given, "offsets")
        self.execute(call, y, h)
        return y if out is None else out, h

    def final_state(self, x, offsets, h0):
        cdef Call call = self.read_sequences(x, offsets, h0)
        cdef ndarray h = self.new_h(call, None)
        self.execute(call, None, h)
        return h

    def step(self, x, h, out):
        if self.reversed and self.state_layers:
            raise ValueError("step needs a stack with no reversed layer, "
                             "since those begin at a sequence's end")
        if h is None:
            raise TypeError("h must be an array of states, not None; begin with zeros")
        cdef Call call = self.read_x(x, ((), ("sequences",)))
        call.batched = call.row_axes
        call.batch = Batch(NULL, call.x.shape[0] if call.batched else 1, 0, 1, NULL)
        call.batch.rows = call.batch.sequences
        self.read_h0(call, h, "h")
        if not call.batched and call.initial.stride:
            call.batched = True  # one row, with a (1, H) state
        cdef ndarray result = self.new_h(call, out)
        if out is not None:
            check_apart(result, "out", call.given_x, "x")
            if not is_same_view(result, call.given_h0):
                check_apart(result, "out", call.given_h0, "h")
        self.execute(call, None, result)
        return result if out is None else out


cdef bint is_same_view(ndarray target, ndarray source) noexcept:
    return (PyArray_BYTES(target) == PyArray_BYTES(source) and cnp.PyArray_IS_C_CONTIGUOUS(source)
            and cnp.PyArray_SAMESHAPE(target, source)
            and cnp.PyArray_ITEMSIZE(target) == cnp.PyArray_ITEMSIZE(source))
