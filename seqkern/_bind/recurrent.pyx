"""Runs layers, alone or stacked, on the caller's arrays.

A model's state is one array, or a pair if its cell has two. The shapes of the caller's arrays are
read once, right after their conversion, since other code may change them at any time.
"""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport int64_t
from libc.string cimport memset
from numpy cimport PyArray_BYTES, ndarray

from seqkern._bind.dense import minor_products

from seqkern._base.status cimport Status
from seqkern._bind.arguments cimport (
    as_array,
    as_integers,
    as_real,
    callers_array,
    checked_copy,
    data_of,
    int64_data,
    is_blank,
    read_integers,
    refuse_results,
    release_gil_for,
    shape_of,
    take_gil,
)
from seqkern._bind.cells cimport BoundLayer, as_states
from seqkern._bind.dense cimport count_rows
from seqkern._bind.offsets cimport Offsets, read_offsets
from seqkern._bind.results cimport (
    Shape,
    append,
    as_real_target,
    check_apart,
    dtype_for,
    extend,
    new_matrix,
    output,
    raise_for,
)
from seqkern._engine.ragged.batch cimport Batch, uniform_batch
from seqkern._engine.rnn.cell cimport WEIGHT_HH, Cell, state_width
from seqkern._engine.rnn.forward_pass cimport Forward
from seqkern._engine.rnn.layer cimport TOKENS, Layer
from seqkern._engine.rnn.stack cimport Stack, run_stack, saved_numbers
from seqkern._engine.rnn.streams cimport run_streams
from seqkern._engine.rnn.walk cimport States
from seqkern._simd.table cimport INT16, INT8

cnp.import_array()

# For each argument that holds a state, the names of the two arrays of a pair.
cdef dict PAIR_NAMES = {
    name: (f"{name}.h", f"{name}.c") for name in ("state", "states", "grad_state", "out")
}


cdef int put_minor_products_in_int16(Layer* layers, Py_ssize_t count) except -1:
    """Have the input products that are a small part of a stack's work try int16, not int8."""
    cdef Py_ssize_t recurrent = 0, i
    work = []
    for i in range(count):
        work.append(layers[i].input.depth * layers[i].input.width)
        recurrent += state_width(&layers[i].cell, 0) * layers[i].input.width
    for i in minor_products(work, recurrent):
        if layers[i].input.precision == INT8:
            layers[i].input.precision = INT16
    return 0


cdef bint is_same_view(ndarray target, ndarray source) noexcept:
    return (PyArray_BYTES(target) == PyArray_BYTES(source) and cnp.PyArray_IS_C_CONTIGUOUS(source)
            and cnp.PyArray_SAMESHAPE(target, source)
            and cnp.PyArray_ITEMSIZE(target) == cnp.PyArray_ITEMSIZE(source))


@cython.final
@cython.freelist(8)
@cython.no_gc
cdef class State:
    """One checked state array of every layer and sequence."""


@cython.final
@cython.freelist(4)
@cython.no_gc
cdef class Call:
    """The checked arguments of one call."""


@cython.final
cdef class Network:
    """Levels of one layer or two side by side, each level feeding the next."""

    def __cinit__(self, levels, bint stacked, batch_first=True, pair_type=tuple):
        levels = [tuple(level) for level in levels]
        self.bound = tuple([layer for level in levels for layer in level])
        cdef BoundLayer first = self.bound[0], bound
        cdef Layer* layers = <Layer*>PyMem_Calloc(len(self.bound), sizeof(Layer))
        cdef int* widths = <int*>PyMem_Calloc(len(levels), sizeof(int))
        self.stack = Stack(
            layers=layers, layer_count=0, level_widths=widths, level_count=len(levels)
        )
        if layers == NULL or widths == NULL:
            raise MemoryError()
        self.inputs = self.outputs = first.layer.inputs
        for i, level in enumerate(levels):
            for bound in level:
                check_fit(i, bound, first, self.outputs)
                layers[self.stack.layer_count] = bound.layer
                self.stack.layer_count += 1
                self.reversed |= bound.layer.reverse
                self.row_nanoseconds += bound.layer.row_nanoseconds
            widths[i], self.outputs = len(level), len(level) * state_width(&first.layer.cell, 0)
        self.cell, self.state_layers = &layers.cell, self.stack.layer_count if stacked else 0
        self.kind, self.dtype = first.kind, dtype_for(first.kind)
        self.tokens, self.vocabulary = first.layer.feed == TOKENS, first.vocabulary
        self.batch_first, self.pair_type = batch_first, pair_type
        if any([(<BoundLayer>each).layer.precision == INT8 for each in self.bound]):
            put_minor_products_in_int16(layers, self.stack.layer_count)

    def __dealloc__(self):
        PyMem_Free(<void*>self.stack.layers)
        PyMem_Free(<void*>self.stack.level_widths)

    @property
    def output_size(self):
        return self.outputs

    def count_rows(self):
        """List (PyTorch's name, first format, rows by format) for each weight matrix."""
        cdef const Layer* layer = self.stack.layers
        cdef Py_ssize_t level, direction, index
        counts = []
        for level in range(self.stack.level_count):
            for direction in range(self.stack.level_widths[level]):
                suffix = f"_l{level}{'_reverse' * direction}" if self.state_layers else ""
                if layer.feed != TOKENS:
                    counts.append((f"weight_ih{suffix}", *count_rows(&layer.input)))
                for index in range(layer.cell.stage_count):
                    # A GRU that resets before the candidate's product has that in a second stage.
                    kind = "hr" if layer.cell.stages[index].weight != WEIGHT_HH else (
                        "hn" if index else "hh"
                    )
                    counts.append((f"weight_{kind}{suffix}", *count_rows(&layer.matrices[index])))
                layer += 1
        return counts

    cdef str describe_x(self, tuple forms):
        """Describe x's shapes for a message, as in '(steps, 8) or (sequences, steps, 8)'."""
        row = () if self.tokens else (str(self.inputs),)
        shapes = [(*form, *row) for form in forms]
        return " or ".join([f"({', '.join(axes)}{',' * (len(axes) == 1)})" for axes in shapes])

    cdef Call read_x(self, x, tuple forms, str condition=""):
        """Check and convert x, and begin a Call with it.

        Each of `forms` names the axes that may count rows, and the shortest form comes first.
        `condition` is added to the message for a wrong shape.
        """
        cdef Call call = Call.__new__(Call)
        cdef int i
        call.given_x = call.x = callers_array(x, "x", IndexError if self.tokens else None)
        if self.tokens:
            call.x = as_integers(call.x, "x", IndexError)
            call.x = checked_copy(call.x, "x", self.vocabulary, "tokens")
        elif is_blank(call.x) and self.inputs:
            call.x = new_matrix(0, self.inputs, self.dtype)
        else:
            call.x = as_real(call.x, "x", self.kind)
        call.row_axes = call.x.ndim - (not self.tokens)
        if not len(<tuple>forms[0]) <= call.row_axes <= len(<tuple>forms[len(forms) - 1]) or (
            not self.tokens and call.x.shape[call.row_axes] != self.inputs
        ):
            raise ValueError(f"x must have shape {self.describe_x(forms)}{condition}, "
                             f"not {shape_of(call.x)}")
        for i in range(call.row_axes):
            call.row_dims[i] = call.x.shape[i]
        return call

    cdef tuple parts_of(self, state, str name):
        """Split a state into a tuple of its arrays, as the caller gave them."""
        if self.cell.state_count == 1:
            return (state,)
        if state is None:
            return None, None
        if not isinstance(state, (tuple, list)) or len(state) != 2:
            raise TypeError(f"{name} must be a pair (h, c), not {type(state).__name__}"
                            + (f" of {len(state)}" if isinstance(state, (tuple, list)) else ""))
        if isinstance(state[1], self.pair_type) and self.pair_type is not tuple:
            refuse_results(state, name)
        return tuple(state)

    cdef str name_of(self, str name, int index):
        """Name array `index` of the state argument `name` for a message, as in 'state.c'."""
        return name if self.cell.state_count == 1 else PAIR_NAMES[name][index]

    cdef object as_state(self, tuple arrays):
        """Undo parts_of(): return the one array, or the named pair."""
        return arrays[0] if self.cell.state_count == 1 else tuple.__new__(self.pair_type, arrays)

    cdef State read_state(self, value, str name, int index, Py_ssize_t sequences):
        """Check and convert one state array, with a state per sequence or one for all."""
        if value is None:
            return None
        cdef State state = State.__new__(State)
        cdef Py_ssize_t layers = self.state_layers, width = state_width(self.cell, index)
        state.name = self.name_of(name, index)
        state.given = callers_array(value, state.name)
        state.array = as_real(state.given, state.name, self.kind)
        state.states = as_states(state.array, state.name, layers, sequences, width)
        state.shared = state.states.data != NULL and state.states.stride == 0
        return state

    cdef tuple read_states(self, tuple parts, str name, Py_ssize_t sequences):
        cdef State first = self.read_state(parts[0], name, 0, sequences)
        if self.cell.state_count == 1:
            return (first,)
        return first, self.read_state(parts[1], name, 1, sequences)

    cdef Call read_ragged(self, x, offsets):
        cdef Call call = self.read_x(x, (("rows",),), " when offsets are given")
        if type(offsets) is Offsets:
            call.offsets = offsets
            if call.offsets.batch.rows != call.row_dims[0]:
                raise ValueError(f"x has {call.row_dims[0]} rows, "
                                 f"but its steps have {call.offsets.batch.rows}")
        else:
            call.offsets = read_offsets(offsets, call.row_dims[0], "x")
        call.batch, call.batched = call.offsets.batch, True
        return call

    cdef bint looks_like_state(self, value) except -1:
        if self.cell.state_count == 2:
            if not isinstance(value, (tuple, list)) or len(value) != 2:
                return False
            value = value[0]
        try:
            array = as_array(value, "h0")
        except (TypeError, ValueError):
            return False
        last_axis = shape_of(array)[array.ndim - 1:]
        return array.dtype.kind == "f" and last_axis == (state_width(self.cell, 0),)

    cdef Call read_sequences(self, x, offsets, tuple states):
        """Check the arguments of a call on whole sequences, with or without offsets."""
        cdef Call call
        cdef tuple axes = ("steps", "sequences") if self.batch_first is False else (
            "sequences", "steps"
        )
        if offsets is not None:
            try:
                call = self.read_ragged(x, offsets)
            except (TypeError, ValueError) as error:
                if not self.looks_like_state(offsets):  # PyTorch's second argument is the state
                    raise
                keyword = "h0=h0" if self.cell.state_count == 1 else "state=(h, c)"
                raise type(error)(f"the second argument is offsets, but this looks like a state; "
                                  f"write model(x, {keyword}). Otherwise: {error}") from None
        else:
            call = self.read_x(x, (("steps",), axes))
            call.batched = call.row_axes == 2
            call.batch = self.equal_sequences(call)
        call.initial = self.read_states(
            states, "h0" if self.cell.state_count == 1 else "state", call.batch.sequences
        )
        return call

    cdef Batch equal_sequences(self, Call call) except *:
        """Describe the batch of a call without offsets, whose sequences have one length."""
        cdef Batch batch
        if not call.batched:
            return uniform_batch(1, call.row_dims[0])
        if self.batch_first is None:
            raise ValueError(
                f"x of shape {shape_of(call.x)} may have its sequences or its steps first, as "
                "this model comes from a time-major source. Convert it with batch_first=False "
                "for (steps, sequences, ...) or batch_first=True for (sequences, steps, ...)"
            )
        if self.batch_first:
            return uniform_batch(call.row_dims[0], call.row_dims[1])
        batch = uniform_batch(call.row_dims[1], call.row_dims[0])
        batch.time_major = True
        return batch

    cdef int shape_rows(self, Shape* shape, Call call, Py_ssize_t width) except -1:
        shape.ndim = 0
        extend(shape, call.row_dims, call.row_axes)
        return append(shape, width)

    cdef int shape_state(self, Shape* shape, int index, bint each, Py_ssize_t sequences) except -1:
        """Set `shape` to that of state array `index`, with an axis of sequences if `each`."""
        shape.ndim = 0
        if self.state_layers:
            append(shape, self.state_layers)
        if each:
            append(shape, sequences)
        return append(shape, state_width(self.cell, index))

    cdef ndarray new_y(self, Call call, out):
        cdef Shape shape
        self.shape_rows(&shape, call, self.outputs)
        return output(out, &shape, self.dtype)

    cdef ndarray new_state(self, Call call, int index, out=None):
        cdef Shape shape
        self.shape_state(&shape, index, call.batched, call.batch.sequences)
        return output(out, &shape, self.dtype, "out" if out is None else self.name_of("out", index))

    cdef tuple new_states(self, Call call):
        if self.cell.state_count == 1:
            return (self.new_state(call, 0),)
        return self.new_state(call, 0), self.new_state(call, 1)

    cdef States whole_states(self, ndarray array, int index, Py_ssize_t sequences) noexcept:
        """Describe to the engine a contiguous array with a state for every layer and sequence."""
        cdef Py_ssize_t size = state_width(self.cell, index) * self.stack.layers.kernels.itemsize
        return States(data=data_of(array), layer_stride=sequences * size, stride=size, places=NULL)

    cdef Forward forward_over(self, Call call, ndarray y) noexcept:
        """Describe the forward pass of a call. Its final states and saved rows are left unset."""
        cdef Py_ssize_t size = self.stack.layers.kernels.itemsize
        cdef Forward run
        cdef int i
        memset(&run, 0, sizeof(run))
        run.layers, run.layer_count = self.stack.layers, self.stack.layer_count
        run.batch, run.interruptible = call.batch, True
        run.x = PyArray_BYTES(call.x)
        run.x_stride = cnp.PyArray_ITEMSIZE(call.x) if self.tokens else self.inputs * size
        run.y, run.y_stride = data_of(y), self.outputs * size
        for i in range(len(call.initial)):
            if call.initial[i] is not None:
                run.initial[i] = (<State>call.initial[i]).states
        return run

    cdef void* release_gil(self, Py_ssize_t rows) noexcept:
        # The first row waits for the weights, so it takes about four times as long.
        return release_gil_for((rows + 3) * self.row_nanoseconds)

    cdef int execute(self, Call call, ndarray y, tuple final, ndarray saved=None) except -1:
        cdef Forward run = self.forward_over(call, y)
        cdef int i
        run.saved = data_of(saved)
        for i in range(self.cell.state_count):
            run.final[i] = self.whole_states(<ndarray>final[i], i, call.batch.sequences)
        cdef void* python = self.release_gil(call.batch.rows)
        cdef Status status = run_stack(&self.stack, &run)
        take_gil(python)
        return raise_for(status)

    def run(self, x, offsets, state, out):
        cdef Call call = self.read_sequences(x, offsets, self.parts_of(state, "state"))
        cdef ndarray y = self.new_y(call, out)
        cdef tuple final = self.new_states(call)
        if out is not None:
            check_apart_from_inputs(y, "out", call, None)
        self.execute(call, y, final)
        return y if out is None else out, self.as_state(final)

    def final_state(self, x, offsets, state):
        cdef Call call = self.read_sequences(x, offsets, self.parts_of(state, "state"))
        cdef tuple final = self.new_states(call)
        self.execute(call, None, final)
        return self.as_state(final)

    cdef Call read_step(self, x, tuple forms, str name):
        """Check x for a call that takes one step with each row. `name` is that call's."""
        if self.reversed and self.state_layers:
            raise ValueError(f"{name} needs a stack with no reversed layer, "
                             "since those begin at a sequence's end")
        cdef Call call = self.read_x(x, forms)
        call.batched = call.row_axes
        call.batch = uniform_batch(call.row_dims[0] if call.batched else 1, 1)
        return call

    def step(self, x, state, out):
        cdef str name = "h" if self.cell.state_count == 1 else "state"
        cdef tuple parts = self.parts_of(state, name), final
        cdef Call call = self.read_step(x, ((), ("sequences",)), "step")
        cdef int i
        if parts[0] is None or parts[self.cell.state_count - 1] is None:
            raise TypeError(f"{name} must hold states, not None; begin with zeros")
        call.initial = self.read_states(parts, name, call.batch.sequences)
        for i in range(self.cell.state_count):
            call.batched |= not (<State>call.initial[i]).shared  # one row, with a (1, H) state
        if out is None:
            final = self.new_states(call)
            self.execute(call, None, final)
            return self.as_state(final)
        parts = self.parts_of(out, "out")
        final = tuple([self.target_of_step(call, i, parts[i]) for i in range(len(parts))])
        if len(final) == 2:
            check_apart(final[0], "out.h", final[1], "out.c")
        self.execute(call, None, final)
        return out if len(final) == 1 or type(out) is self.pair_type else self.as_state(parts)

    cdef ndarray target_of_step(self, Call call, int index, out):
        """Check the `out` of step() for state array `index`, which it may overwrite in place."""
        cdef str name = self.name_of("out", index)
        if out is None:
            raise TypeError(f"{name} must be a NumPy array, not None")
        cdef ndarray target = self.new_state(call, index, out)
        cdef State own = call.initial[index]
        cdef bint in_place = is_same_view(target, own.given)
        check_apart_from_inputs(target, name, call, own if in_place else None)
        return target

    cdef ndarray stored_states(self, Call call, int index, value, Py_ssize_t streams):
        """Check an array of step_streams(), with `streams` states, or any number for -1."""
        cdef str name = self.name_of("states", index)
        cdef ndarray array = as_real_target(value, name)
        cdef int axis = self.state_layers > 0
        cdef Shape shape
        if streams < 0 and array.ndim != axis + 2:
            raise ValueError(
                f"{name} must have shape ({f'{self.state_layers}, ' * axis}streams, "
                f"{state_width(self.cell, index)}), not {shape_of(array)}"
            )
        self.shape_state(&shape, index, True, array.shape[axis] if streams < 0 else streams)
        check_apart(array, name, call.given_x, "x")
        return output(array, &shape, self.dtype, name)

    def step_streams(self, x, states, streams):
        cdef Call call = self.read_step(x, (("rows",),), "step_streams")
        cdef tuple parts = self.parts_of(states, "states")
        cdef list stored = [self.stored_states(call, 0, parts[0], -1)]
        cdef Py_ssize_t count = (<ndarray>stored[0]).shape[self.state_layers > 0]
        cdef int i
        if len(parts) == 2:
            stored.append(self.stored_states(call, 1, parts[1], count))
            check_apart(stored[0], "states.h", stored[1], "states.c")
        cdef ndarray chosen = read_integers(streams, "streams", IndexError)
        if chosen.ndim != 1 or chosen.shape[0] != call.batch.rows:
            raise ValueError(f"streams must have shape ({call.batch.rows},), one for each row "
                             f"of x, not {shape_of(chosen)}")
        chosen, call.initial = checked_copy(chosen, "streams", count, "streams"), ()
        cdef ndarray y = self.new_y(call, None)
        cdef Forward run = self.forward_over(call, y)
        for i in range(len(stored)):
            run.initial[i] = run.final[i] = self.whole_states(stored[i], i, count)
        cdef const int64_t* places = int64_data(chosen)
        cdef void* python = self.release_gil(call.batch.rows)
        cdef Status status = run_streams(run, places)
        take_gil(python)
        raise_for(status)
        return y

    cdef Py_ssize_t saved_size(self, Call call) noexcept:
        cdef Py_ssize_t total = 0, i
        for i in range(self.stack.layer_count):
            total += saved_numbers(&self.stack.layers[i].cell, call.batch.rows)
        return total


cdef int check_fit(
    Py_ssize_t level, BoundLayer bound, BoundLayer first, Py_ssize_t inputs
) except -1:
    """Check that a layer takes `inputs` numbers a row, and has the first layer's states and dtype.

    The engine trusts that all of a stack's layers do.
    """
    cdef const Cell* cell = &bound.layer.cell
    cdef const Cell* wanted = &first.layer.cell
    if bound.layer.inputs != inputs:
        misfit = "input_size", bound.layer.inputs, inputs
    elif cell.layout.hidden != wanted.layout.hidden:
        misfit = "hidden_size", cell.layout.hidden, wanted.layout.hidden
    elif state_width(cell, 0) != state_width(wanted, 0):
        misfit = "output_size", state_width(cell, 0), state_width(wanted, 0)
    elif bound.kind != first.kind:
        misfit = "dtype", bound.dtype, first.dtype
    elif cell.state_count != wanted.state_count:
        misfit = "a state count of", cell.state_count, wanted.state_count
    else:
        return 0
    raise ValueError("layers[{}] has {} {}, but needs {}".format(level, *misfit))


cdef int check_apart_from_inputs(ndarray target, str name, Call call, State allowed) except -1:
    """Refuse a `target` that overlaps any input of the call, except the state `allowed`."""
    cdef State state
    check_apart(target, name, call.given_x, "x")
    for state in call.initial:
        if state is not None and state is not allowed:
            check_apart(target, name, state.given, state.name)
    if call.offsets is not None:
        check_apart(target, name, call.offsets.given, "offsets")
    return 0
