# Paddle's operators: their weight layouts, described to the GRU engine without a copy.

from libc.string cimport memset

from seqkern._loops.gru_layer cimport PROJECTED
from seqkern._loops.matmul cimport FEW_ROWS
from seqkern._loops.rows cimport copy_rows
from seqkern._simd.table cimport CANDIDATE, LANE_SLOTS, MIXED, RESET, UPDATE


cdef ndarray read_matrix(value, str name, Py_ssize_t columns, int kind):
    cdef ndarray array = as_array(value, name)
    if is_blank(array):
        array = array.reshape(0, columns)
    if array.ndim != 2 or array.shape[1] != columns:
        raise ValueError(f"{name} must have shape (rows, {columns}), not {shape_of(array)}")
    return as_real(array, name, kind)


cdef ndarray run_cell(Cell cell, ndarray x, Batch batch, States initial, ndarray saved):
    cdef ndarray y = new_matrix(batch.rows, cell.layer.rule.hidden, dtype_for(cell.kind))
    cdef Forward run = forward_over(&cell.layer, 1, batch, x, 1)
    run.initial, run.saved = initial, data_of(saved)
    run.y, run.y_stride = PyArray_BYTES(y), bytes_from(y, 1)
    forward(&run)
    return y


def search_grnn(x, offsets, wi, wh):
    cdef ndarray w = as_array(wi, "wi"), u = as_array(wh, "wh")
    cdef Cell cell = Cell.__new__(Cell)
    cell.kind = common_type(w, "wi", u, "wh")
    if u.ndim != 3 or u.shape[0] != 3 or u.shape[1] != u.shape[2] or u.shape[1] == 0:
        raise ValueError(f"wh must have shape (3, H, H) with H >= 1, not {shape_of(u)}")
    cdef Py_ssize_t hidden = u.shape[1]
    if w.ndim != 3 or w.shape[0] != 3 or w.shape[1] != hidden:
        raise ValueError(f"wi must have shape (3, {hidden}, E), not {shape_of(w)}")
    cdef ndarray rows = read_matrix(x, "x", w.shape[2], cell.kind)
    cdef Offsets bounds = read_offsets(offsets, rows.shape[0], "x")
    w, u = as_type(w, cell.kind), as_type(u, cell.kind)

    cell.use_usual_rule()
    cell.order_gates(hidden, 1, 2, 0)
    cdef Weights weights = cell.matrices(w, u)
    cell.prepare(&weights, bounds.batch.rows <= FEW_ROWS)
    return run_cell(cell, rows, bounds.batch, States(NULL, 0, 0), None)


cdef Cell paddle_cell(Weights* weights, weight, bias, gate_activation, activation, origin_mode):
    """The cell of gru_unit and dynamic_gru, not yet prepared, and (out) where its weights are."""
    cdef Cell cell = Cell.__new__(Cell)
    cell.layer.feed, cell.layer.rule.clip = PROJECTED, INFINITY
    cell.layer.rule.update_keeps_state = read_flag(origin_mode, "origin_mode")
    cell.layer.rule.gate_activation = <Activation>read_activation(
        gate_activation, "gate_activation", True
    )
    cell.layer.rule.activation = <Activation>read_activation(activation, "activation", True)

    cdef ndarray u = as_array(weight, "weight"), c = None
    cell.kind = arithmetic_type(u, "weight")
    if u.ndim != 2 or u.shape[1] != 3 * u.shape[0] or u.shape[0] == 0:
        raise ValueError(f"weight must have shape (H, 3H) with H >= 1, not {shape_of(u)}")
    u = as_type(u, cell.kind)
    cdef Py_ssize_t hidden = u.shape[0], size = cnp.PyArray_ITEMSIZE(u), row = hidden * size
    cell.order_gates(hidden, 1, 0, 2)
    memset(weights, 0, sizeof(Weights))
    # The memory holds an (H, 2H) matrix for update and reset, then an (H, H) one.
    weights.recurrent[0] = Strided(PyArray_BYTES(u) + row, 2 * row, size)
    weights.recurrent[1] = Strided(PyArray_BYTES(u), 2 * row, size)
    weights.recurrent[2] = Strided(PyArray_BYTES(u) + 2 * hidden * row, row, size)
    cdef const char** gates = weights.recurrent_bias
    if bias is not None:
        c = as_real(as_array(bias, "bias"), "bias", cell.kind)
        if not (0 < c.ndim < 3 and c.shape[c.ndim - 1] == cnp.PyArray_SIZE(c) == 3 * hidden):
            raise ValueError(f"bias must have shape (1, {3 * hidden}) or ({3 * hidden},), "
                             f"not {shape_of(c)}")
        bias_by_gate(gates, c)
        gates[0], gates[1] = gates[1], gates[0]
    cell.borrowed = u, c
    return cell


def dynamic_gru(
    input, offsets, weight, bias, h0, is_reverse, gate_activation, activation, origin_mode
):
    cdef Weights weights
    cdef Cell cell = paddle_cell(&weights, weight, bias, gate_activation, activation, origin_mode)
    cdef Py_ssize_t hidden = cell.layer.rule.hidden
    cell.layer.reverse = read_flag(is_reverse, "is_reverse")
    cdef ndarray rows = read_matrix(input, "input", 3 * hidden, cell.kind)
    cdef Offsets bounds = read_offsets(offsets, rows.shape[0], "input")
    cdef States initial = States(NULL, 0, 0)
    if h0 is not None:
        h0 = as_real(as_array(h0, "h0"), "h0", cell.kind)
        initial = read_states(h0, "h0", 0, bounds.batch.sequences, hidden)
    cell.prepare(&weights, bounds.batch.rows <= FEW_ROWS)
    return run_cell(cell, rows, bounds.batch, initial, None)


cdef void copy_slot(ndarray target, int place, ndarray saved, int slot) noexcept:
    cdef Py_ssize_t stride = bytes_from(saved, 1), size = stride // LANE_SLOTS
    copy_rows(PyArray_BYTES(target) + place * size, bytes_from(target, 1),
              PyArray_BYTES(saved) + slot * size, stride, saved.shape[0], size)


def gru_unit(input, hidden_prev, weight, bias, gate_activation, activation, origin_mode):
    cdef Weights weights
    cdef Cell cell = paddle_cell(&weights, weight, bias, gate_activation, activation, origin_mode)
    cdef Py_ssize_t hidden = cell.layer.rule.hidden
    cdef ndarray rows = read_matrix(input, "input", 3 * hidden, cell.kind)
    cdef ndarray states = read_matrix(hidden_prev, "hidden_prev", hidden, cell.kind)
    cdef Py_ssize_t count = rows.shape[0]
    if states.shape[0] != count:
        raise ValueError(f"hidden_prev has {states.shape[0]} rows, but input has {count}")
    cdef ndarray saved = new_matrix(count, LANE_SLOTS * hidden, rows.descr)
    cdef ndarray mixed = new_matrix(count, hidden, rows.descr)
    cdef ndarray gate = new_matrix(count, 3 * hidden, rows.descr)
    cell.prepare(&weights, count <= FEW_ROWS)
    cdef States initial = States(PyArray_BYTES(states), 0, bytes_from(states, 1))
    cdef ndarray y = run_cell(cell, rows, Batch(NULL, count, count, 1, NULL), initial, saved)
    copy_slot(gate, 0, saved, UPDATE)
    copy_slot(gate, 1, saved, RESET)
    copy_slot(gate, 2, saved, CANDIDATE)
    copy_slot(mixed, 0, saved, MIXED)
    return y, mixed, gate
