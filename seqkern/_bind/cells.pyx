"""Checks and prepares the weights and options of one recurrent layer."""

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY
from numpy cimport NPY_FLOAT32, PyArray_BYTES

from seqkern._bind.arguments import ACTIVATIONS, PRECISIONS

from seqkern._base.arena cimport CACHE_LINE
from seqkern._base.status cimport Status
from seqkern._bind.arguments cimport (
    KERNELS32,
    arithmetic_type,
    as_array,
    as_real,
    as_type,
    common_type,
    data_of,
    frozen_copy,
    is_blank,
    kernels_for,
    read_activation,
    read_clip,
    read_flag,
    read_precision,
    release_gil_for,
    shape_of,
    take_gil,
)
from seqkern._bind.results cimport dtype_for, new_matrix, raise_for
from seqkern._engine.rnn.cell cimport (
    BIAS_HH,
    BIAS_IH,
    PARAMETERS,
    UNIT_WEIGHTS,
    WEIGHT_HH,
    WEIGHT_HR,
    WEIGHT_IH,
    Cell,
    Parameter,
)
from seqkern._engine.rnn.gru cimport describe_gru
from seqkern._engine.rnn.layer cimport (
    embed_layer,
    estimate_cost,
    largest_matrix,
    point_at_arrays,
    prepare_layer,
    release_layer,
)
from seqkern._engine.rnn.lstm cimport describe_lstm
from seqkern._engine.rnn.stack cimport saved_numbers
from seqkern._simd.cell_table cimport Activation, CellLayout
from seqkern._simd.cells.lstm_table cimport PEEPHOLES
from seqkern._simd.table cimport FULL, INT16, Precision

cnp.import_array()

cdef tuple WEIGHT_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr", "peephole")


@cython.final
cdef class BoundLayer:
    """Owns a layer of the engine. Only new_layer() makes one."""

    def __dealloc__(self):
        if self.owns_memory:
            release_layer(&self.layer)

    @property
    def dtype(self):
        return dtype_for(self.kind)

    @property
    def hidden_size(self):
        return self.layer.cell.layout.hidden

    def options(self):
        """Return the options that all cells have, as plain Python values."""
        cdef const CellLayout* layout = &self.layer.cell.layout
        return {
            "gate_activation": ACTIVATIONS[layout.gate_activation],
            "activation": ACTIVATIONS[layout.activation],
            "preactivation_clip": None if layout.clip == INFINITY else layout.clip,
            "reverse": self.layer.reverse,
            "precision": PRECISIONS[self.layer.precision],
        }

    cdef int read_options(self, gate_activation, activation, clip, bint numbered) except -1:
        """Check and set the activations and the clip. The cell must be described first."""
        cdef CellLayout* layout = &self.layer.cell.layout
        layout.gate_activation = <Activation>read_activation(
            gate_activation, "gate_activation", numbered
        )
        layout.activation = <Activation>read_activation(activation, "activation", numbered)
        layout.clip = read_clip(clip)
        return 0

    cdef int prepare(self, bint in_place) except -1:
        """Pack the weights for the products, or with `in_place` let BLAS read them as they are."""
        cdef void* python = release_gil_for(0 if in_place else largest_matrix(&self.layer) / 4.0)
        self.owns_memory = prepare_layer(&self.layer, in_place)
        take_gil(python)
        if not self.owns_memory:
            raise MemoryError("no memory for the prepared weights")
        return 0


cdef BoundLayer new_layer(int kind, Py_ssize_t inputs):
    cdef BoundLayer bound = BoundLayer.__new__(BoundLayer)
    bound.kind, bound.layer.kernels, bound.layer.inputs = kind, kernels_for(kind), inputs
    return bound


cdef list read_arrays(list weights):
    """List views of the weights, indexed by Parameter, with None for those not given."""
    return [
        None if i >= len(weights) or i > WEIGHT_HH and weights[i] is None
        else as_array(weights[i], WEIGHT_NAMES[i])
        for i in range(<int>PARAMETERS)
    ]


cdef int check_shape(list arrays, Parameter parameter, tuple shape) except -1:
    cdef ndarray array = arrays[parameter]
    if array is not None and shape_of(array) != shape:
        raise ValueError(f"{WEIGHT_NAMES[parameter]} must have shape {shape}, "
                         f"not {shape_of(array)}")
    return 0


cdef BoundLayer layer_for(list arrays, Py_ssize_t gate_rows, Precision precision):
    """Check the weights that all cells have, and make a layer whose cell is not yet described.

    `gate_rows` is the number of rows of weight_hh. The entries of `arrays` are replaced by their
    conversions to one float type.
    """
    cdef ndarray w = arrays[WEIGHT_IH], projection = arrays[WEIGHT_HR]
    cdef int kind = common_type(w, "weight_ih", arrays[WEIGHT_HH], "weight_hh"), i
    if projection is not None:
        kind = max(kind, arithmetic_type(projection, "weight_hr"))
    if w.ndim != 2 or w.shape[0] != gate_rows:
        raise ValueError(f"weight_ih must have shape ({gate_rows}, E), not {shape_of(w)}")
    check_shape(arrays, BIAS_IH, (gate_rows,))
    check_shape(arrays, BIAS_HH, (gate_rows,))
    for i in range(<int>PARAMETERS):
        if arrays[i] is not None:
            arrays[i] = as_real(arrays[i], WEIGHT_NAMES[i], kind)
    cdef BoundLayer bound = new_layer(kind if precision == FULL else NPY_FLOAT32, w.shape[1])
    bound.layer.precision = precision
    return bound


cdef BoundLayer read_gru(
    list arrays, Precision precision, bint reset_after, bint update_keeps_state
):
    cdef ndarray u = arrays[WEIGHT_HH]
    if u.ndim != 2 or u.shape[0] != 3 * u.shape[1] or u.shape[1] == 0:
        raise ValueError(f"weight_hh must have shape (3H, H) with H >= 1, not {shape_of(u)}")
    cdef BoundLayer bound = layer_for(arrays, u.shape[0], precision)
    describe_gru(
        &bound.layer.cell, bound.layer.kernels, u.shape[1], reset_after, update_keeps_state
    )
    return bound


cdef BoundLayer read_lstm(list arrays, Precision precision):
    cdef ndarray u = arrays[WEIGHT_HH]
    cdef bint projects = arrays[WEIGHT_HR] is not None
    if u.ndim != 2 or u.size == 0 or u.shape[0] % 4 or not (
        projects or u.shape[0] == 4 * u.shape[1]
    ):
        raise ValueError("weight_hh must have shape (4H, H), or (4H, P) beside a weight_hr, "
                         f"with H and P >= 1, not {shape_of(u)}")
    cdef Py_ssize_t hidden = u.shape[0] // 4
    check_shape(arrays, WEIGHT_HR, (u.shape[1], hidden))
    check_shape(arrays, UNIT_WEIGHTS, (PEEPHOLES, hidden))
    cdef BoundLayer bound = layer_for(arrays, u.shape[0], precision)
    describe_lstm(&bound.layer.cell, bound.layer.kernels, hidden, u.shape[1] if projects else 0,
                  arrays[UNIT_WEIGHTS] is not None)
    return bound


cdef int attach(BoundLayer bound, list arrays) except -1:
    """Point a described layer at converted arrays, and keep them alive."""
    cdef const char* data[<int>PARAMETERS]
    cdef int i
    bound.weights = tuple(arrays)
    for i in range(<int>PARAMETERS):
        if arrays[i] is not None:
            arrays[i] = as_type(arrays[i], bound.kind)  # integer precisions need float32
        data[i] = data_of(arrays[i])
    bound.kept = arrays
    point_at_arrays(&bound.layer, data)
    estimate_cost(&bound.layer)
    return 0


cdef BoundLayer finish(BoundLayer bound, list arrays, gate_activation, activation, clip, reverse):
    """Set a described layer's options, give it its own copy of the weights, and prepare it."""
    bound.read_options(gate_activation, activation, clip, False)
    bound.layer.reverse = read_flag(reverse, "reverse")
    attach(bound, [
        None if array is None else frozen_copy(array, name, cnp.PyArray_TYPE(array))
        for name, array in zip(WEIGHT_NAMES, arrays)
    ])
    bound.prepare(False)
    return bound


def make_gru(
    list weights not None, *, reset_after, update_keeps_state, gate_activation, activation,
    preactivation_clip, reverse, precision,
):
    """Make a prepared GRU layer with its own copy of the weights."""
    cdef list arrays = read_arrays(weights)
    cdef BoundLayer bound = read_gru(
        arrays, <Precision>read_precision(precision), read_flag(reset_after, "reset_after"),
        read_flag(update_keeps_state, "update_keeps_state"),
    )
    return finish(bound, arrays, gate_activation, activation, preactivation_clip, reverse)


def make_lstm(
    list weights not None, *, gate_activation, activation, preactivation_clip, reverse, precision
):
    """Make a prepared LSTM layer with its own copy of the weights."""
    cdef list arrays = read_arrays(weights)
    cdef BoundLayer bound = read_lstm(arrays, <Precision>read_precision(precision))
    return finish(bound, arrays, gate_activation, activation, preactivation_clip, reverse)


cdef BoundLayer borrowed_layer(str cell, list weights, Precision precision):
    """Make an unprepared layer of PyTorch's cell that reads the caller's own weights."""
    cdef list arrays = read_arrays(weights)
    cdef BoundLayer bound
    if cell == "lstm":
        bound = read_lstm(arrays, precision)
    elif cell == "gru" and arrays[WEIGHT_HR] is None:
        bound = read_gru(arrays, precision, True, True)
    else:
        raise ValueError(f"cell must be 'lstm', or 'gru' with no weight_hr, not {cell!r}")
    attach(bound, arrays)
    return bound


def saved_size(str cell, Py_ssize_t layers, Py_ssize_t hidden, Py_ssize_t projection, rows):
    """Count the numbers that run_borrowed() saves.

    `rows` may be symbolic, so this repeats the rounding of saved_numbers() in Python's arithmetic.
    """
    cdef Cell described
    if cell == "lstm":
        describe_lstm(&described, KERNELS32, hidden, projection, False)
    else:
        describe_gru(&described, KERNELS32, hidden, True, True)
    spare = saved_numbers(&described, 0)
    return layers * ((rows * described.layout.saved_width + 2 * spare - 1) // spare * spare)


def embedding_table(BoundLayer bound not None, table):
    """Check the embeddings that feed a layer, and return a private copy."""
    cdef ndarray given = as_array(table, "table")
    cdef Py_ssize_t inputs = bound.layer.inputs
    if is_blank(given):
        given = given.reshape(0, inputs)
    if given.ndim != 2 or given.shape[1] != inputs:
        raise ValueError(f"table must have shape (tokens, {inputs}), not {shape_of(given)}")
    # In the type of the weights, so that a change of precision can be undone.
    return frozen_copy(given, "table", cnp.PyArray_TYPE(bound.weights[0]))


def embedded_layer(BoundLayer bound not None, ndarray table not None, first_format):
    """Make a layer like `bound` that takes ids into a table from embedding_table().

    Every token's input product is computed here. `first_format` is the format that this product
    tries first in the layer's network, which may be finer than the layer's own.
    """
    cdef BoundLayer result = new_layer(bound.kind, bound.layer.inputs)
    cdef Py_ssize_t tokens = table.shape[0], columns = bound.layer.input.columns
    table = as_type(table, bound.kind)
    # The spare rows let the first begin on a cache line.
    cdef ndarray input_rows = new_matrix(
        tokens + 1 + CACHE_LINE // columns, columns, dtype_for(bound.kind)
    )
    cdef char* start = PyArray_BYTES(input_rows) + -<size_t>PyArray_BYTES(input_rows) % CACHE_LINE
    cdef const char* embeddings = PyArray_BYTES(table)
    cdef Status status
    result.layer, result.vocabulary, result.kept = bound.layer, tokens, (bound, input_rows)
    if read_precision(first_format) == INT16 and bound.layer.input.precision != FULL:
        result.layer.input.precision = INT16
    with nogil:
        status = embed_layer(&result.layer, embeddings, tokens, start)
    raise_for(status)
    return result


cdef States as_states(
    ndarray states, str name, Py_ssize_t layers, Py_ssize_t sequences, Py_ssize_t width
) except *:
    """Check an array of one state per sequence, or one for all, and describe it to the engine.

    `layers` is 0 if the array has no axis of layers.
    """
    cdef int lead = layers > 0
    cdef bint each = states.ndim == lead + 2
    cdef Py_ssize_t size = width * cnp.PyArray_ITEMSIZE(states)
    if sequences == 0 and is_blank(states):
        return States(data=NULL, layer_stride=0, stride=0, places=NULL)
    if not (
        (each and states.shape[lead] == sequences or states.ndim == lead + 1)
        and states.shape[states.ndim - 1] == width
        and (not lead or states.shape[0] == layers)
    ):
        front = (layers,) if lead else ()
        raise ValueError(f"{name} must have shape {(*front, sequences, width)} "
                         f"or {(*front, width)}, not {shape_of(states)}")
    return States(data=PyArray_BYTES(states), layer_stride=size * sequences if each else size,
                  stride=size if each else 0, places=NULL)
