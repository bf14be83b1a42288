"""Binds Paddle's GRU operators, describing their weight layouts to the engine without a copy."""

cimport numpy as cnp
from libc.string cimport memset
from numpy cimport PyArray_BYTES, ndarray

from seqkern._base.status cimport Status
from seqkern._bind.arguments cimport (
    arithmetic_type,
    as_array,
    as_real,
    as_type,
    common_type,
    data_of,
    is_blank,
    read_flag,
    release_gil_for,
    shape_of,
    take_gil,
)
from seqkern._bind.cells cimport BoundLayer, as_states, new_layer
from seqkern._bind.offsets cimport Offsets, read_offsets
from seqkern._bind.results cimport bytes_from, dtype_for, new_matrix, raise_for
from seqkern._engine.linear.matrix cimport blas_beats_packing
from seqkern._engine.ragged.batch cimport Batch, uniform_batch
from seqkern._engine.ragged.rows cimport copy_rows
from seqkern._engine.rnn.cell cimport PARAMETERS, WEIGHT_HH, WEIGHT_IH, Cell
from seqkern._engine.rnn.forward cimport run_forward
from seqkern._engine.rnn.forward_pass cimport Forward
from seqkern._engine.rnn.gru cimport describe_gru
from seqkern._engine.rnn.layer cimport INPUT_ROWS, Weights, largest_matrix, point_at_arrays
from seqkern._simd.cell_table cimport CellLayout
from seqkern._simd.cells.gru_table cimport CANDIDATE, CANDIDATE_GATE, MIXED, RESET, UPDATE
from seqkern._simd.table cimport Strided

cnp.import_array()


cdef ndarray read_matrix(value, str name, Py_ssize_t columns, int kind):
    cdef ndarray array = as_array(value, name)
    if is_blank(array):
        array = array.reshape(0, columns)
    if array.ndim != 2 or array.shape[1] != columns:
        raise ValueError(f"{name} must have shape (rows, {columns}), not {shape_of(array)}")
    return as_real(array, name, kind)


cdef void order_gates(Cell* cell, int reset, int update, int candidate) noexcept:
    """Say which block of the input weights, or of an input row, each gate has."""
    cell.layout.gate_at[<int>RESET] = reset * cell.layout.hidden
    cell.layout.gate_at[<int>UPDATE] = update * cell.layout.hidden
    cell.layout.gate_at[<int>CANDIDATE_GATE] = candidate * cell.layout.hidden


cdef ndarray run_once(BoundLayer bound, ndarray x, Batch batch, ndarray h0, ndarray saved):
    """Prepare a layer for this batch alone, run it, and return y."""
    cdef Py_ssize_t hidden = bound.layer.cell.layout.hidden
    cdef Forward run
    memset(&run, 0, sizeof(run))
    if h0 is not None:
        run.initial[0] = as_states(h0, "h0", 0, batch.sequences, hidden)
    cdef ndarray y = new_matrix(batch.rows, hidden, dtype_for(bound.kind))
    bound.prepare(blas_beats_packing(largest_matrix(&bound.layer), batch.rows, batch.longest))
    run.layers, run.layer_count, run.batch, run.interruptible = &bound.layer, 1, batch, True
    run.x, run.x_stride = PyArray_BYTES(x), bytes_from(x, 1)
    run.y, run.y_stride, run.saved = PyArray_BYTES(y), bytes_from(y, 1), data_of(saved)
    cdef void* python = release_gil_for((batch.rows + 3) * bound.layer.row_nanoseconds)
    cdef Status status = run_forward(&run)
    take_gil(python)
    raise_for(status)
    return y


def search_grnn(x, offsets, wi, wh):
    cdef ndarray w = as_array(wi, "wi"), u = as_array(wh, "wh")
    cdef int kind = common_type(w, "wi", u, "wh")
    if u.ndim != 3 or u.shape[0] != 3 or u.shape[1] != u.shape[2] or u.shape[1] == 0:
        raise ValueError(f"wh must have shape (3, H, H) with H >= 1, not {shape_of(u)}")
    cdef Py_ssize_t hidden = u.shape[1]
    if w.ndim != 3 or w.shape[0] != 3 or w.shape[1] != hidden:
        raise ValueError(f"wi must have shape (3, {hidden}, E), not {shape_of(w)}")
    cdef ndarray rows = read_matrix(x, "x", w.shape[2], kind)
    cdef Offsets bounds = read_offsets(offsets, rows.shape[0], "x")
    cdef BoundLayer bound = new_layer(kind, w.shape[2])
    cdef const char* arrays[<int>PARAMETERS]
    w, u = as_type(w, kind), as_type(u, kind)
    memset(arrays, 0, sizeof(arrays))
    arrays[<int>WEIGHT_IH], arrays[<int>WEIGHT_HH] = PyArray_BYTES(w), PyArray_BYTES(u)
    describe_gru(&bound.layer.cell, bound.layer.kernels, hidden, True, True)
    order_gates(&bound.layer.cell, reset=1, update=2, candidate=0)
    point_at_arrays(&bound.layer, arrays)
    return run_once(bound, rows, bounds.batch, None, None)


cdef BoundLayer paddle_layer(weight, bias, gate_activation, activation, origin_mode):
    """Make the unprepared layer of gru_unit and dynamic_gru."""
    cdef ndarray u = as_array(weight, "weight"), c = None
    cdef BoundLayer bound = new_layer(arithmetic_type(u, "weight"), 0)
    if u.ndim != 2 or u.shape[1] != 3 * u.shape[0] or u.shape[0] == 0:
        raise ValueError(f"weight must have shape (H, 3H) with H >= 1, not {shape_of(u)}")
    u = as_type(u, bound.kind)
    cdef Py_ssize_t hidden = u.shape[0], size = cnp.PyArray_ITEMSIZE(u), row = hidden * size
    cdef Cell* cell = &bound.layer.cell
    cdef Weights* weights = &bound.layer.weights
    describe_gru(cell, bound.layer.kernels, hidden, False, read_flag(origin_mode, "origin_mode"))
    order_gates(cell, reset=1, update=0, candidate=2)
    bound.read_options(gate_activation, activation, None, True)
    if bias is not None:
        c = as_real(as_array(bias, "bias"), "bias", bound.kind)
        if not (0 < c.ndim < 3 and c.shape[c.ndim - 1] == cnp.PyArray_SIZE(c) == 3 * hidden):
            raise ValueError(f"bias must have shape (1, {3 * hidden}) or ({3 * hidden},), "
                             f"not {shape_of(c)}")
        weights.biases[1][0] = PyArray_BYTES(c) + 2 * row
    # The memory holds an (H, 2H) matrix for update and reset, then an (H, H) one.
    cdef int gate
    for gate in (RESET, UPDATE):
        weights.blocks[0][gate] = Strided(
            PyArray_BYTES(u) + cell.layout.gate_at[gate] * size, 2 * row, size
        )
        if c is not None:
            weights.biases[0][gate] = PyArray_BYTES(c) + cell.layout.gate_at[gate] * size
    weights.blocks[1][0] = Strided(PyArray_BYTES(u) + 2 * hidden * row, row, size)
    bound.layer.feed, bound.kept = INPUT_ROWS, (u, c)
    return bound


def dynamic_gru(
    input, offsets, weight, bias, h0, is_reverse, gate_activation, activation, origin_mode
):
    cdef BoundLayer bound = paddle_layer(weight, bias, gate_activation, activation, origin_mode)
    bound.layer.reverse = read_flag(is_reverse, "is_reverse")
    cdef ndarray rows = read_matrix(input, "input", 3 * bound.layer.cell.layout.hidden, bound.kind)
    cdef Offsets bounds = read_offsets(offsets, rows.shape[0], "input")
    if h0 is not None:
        h0 = as_real(as_array(h0, "h0"), "h0", bound.kind)
    return run_once(bound, rows, bounds.batch, h0, None)


cdef void copy_slot(
    ndarray target, Py_ssize_t at, ndarray saved, const CellLayout* layout, int slot
) noexcept:
    """Copy one slot of every saved row into `target`, from column `at` on."""
    cdef Py_ssize_t size = cnp.PyArray_ITEMSIZE(saved)
    copy_rows(PyArray_BYTES(target) + at * size, bytes_from(target, 1),
              PyArray_BYTES(saved) + layout.saved_at[slot] * size, bytes_from(saved, 1),
              saved.shape[0], layout.hidden * size)


def gru_unit(input, hidden_prev, weight, bias, gate_activation, activation, origin_mode):
    cdef BoundLayer bound = paddle_layer(weight, bias, gate_activation, activation, origin_mode)
    cdef const CellLayout* layout = &bound.layer.cell.layout
    cdef ndarray rows = read_matrix(input, "input", 3 * layout.hidden, bound.kind)
    cdef ndarray states = read_matrix(hidden_prev, "hidden_prev", layout.hidden, bound.kind)
    cdef Py_ssize_t count = rows.shape[0]
    if states.shape[0] != count:
        raise ValueError(f"hidden_prev has {states.shape[0]} rows, but input has {count}")
    cdef ndarray saved = new_matrix(count, layout.saved_width, rows.descr)
    cdef ndarray mixed = new_matrix(count, layout.hidden, rows.descr)
    cdef ndarray gate = new_matrix(count, 3 * layout.hidden, rows.descr)
    cdef ndarray y = run_once(bound, rows, uniform_batch(count, 1), states, saved)
    copy_slot(gate, layout.gate_at[<int>UPDATE], saved, layout, UPDATE)
    copy_slot(gate, layout.gate_at[<int>RESET], saved, layout, RESET)
    copy_slot(gate, layout.gate_at[<int>CANDIDATE_GATE], saved, layout, CANDIDATE)
    copy_slot(mixed, 0, saved, layout, MIXED)
    return y, mixed, gate
