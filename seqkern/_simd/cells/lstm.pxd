# The elementwise part of an LSTM step, forwards and backwards.
#
# A gate's last vector may run on into other numbers of the input row. They end up in the lane's
# padding, and in no result. The clip bounds the gates and the candidate, never the cell state.
#
# The gates are i, k (forget) and o, and n is the candidate. f is the gates' activation, and g that
# of the candidate and the cell state.

from libc.math cimport INFINITY

from seqkern._simd.activations cimport Bounds, Curve, activate, argument_limit, curve_of, through
from seqkern._simd.cell_table cimport SIGMOID, TANH, Activation, BackStep, CellLayout, StageKernels
from seqkern._simd.cells.lstm_table cimport (
    CELL_STATE,
    FORGET_GATE,
    GATED,
    INPUT_GATE,
    LSTM_GATES,
    NEW_CONTENT,
    OUTPUT_GATE,
    PROJECTED,
    PROJECTS,
    LstmKernels,
)
from seqkern._simd.vector cimport VLEN, add_to, fma, load, real, store, vec


cdef inline vec argument(
    const CellLayout* cell, const real* x, const real* unit, int gate
) noexcept nogil:
    """Return one vector of a gate's argument: W x + U h, plus both biases."""
    return load(x + cell.gate_at[gate]) + load(unit + cell.product_at[gate])


cdef inline void update_cell_state(
    Activation f, Activation g, CellLayout cell, const real* inputs, real* lane, Py_ssize_t count,
    const real* peepholes,
) noexcept nogil:
    """Compute i, k and n, and then c = k * c + i * n."""
    cdef Bounds f_limit = argument_limit(f, cell.clip, cell.saturates_nan)
    cdef Bounds g_limit = argument_limit(g, cell.clip, cell.saturates_nan)
    cdef Py_ssize_t block, at
    cdef real* unit
    cdef vec i, k, n, c
    for _ in range(count):
        for block in range(cell.padded // VLEN):
            at = block * VLEN
            unit = lane + at
            i = argument(&cell, inputs + at, unit, INPUT_GATE)
            k = argument(&cell, inputs + at, unit, FORGET_GATE)
            c = load(unit + cell.lane_at[<int>CELL_STATE])
            if peepholes:
                i = fma(load(peepholes + at), c, i)
                k = fma(load(peepholes + cell.padded + at), c, k)
            i, k = activate(f, f_limit, i), activate(f, f_limit, k)
            n = activate(g, g_limit, argument(&cell, inputs + at, unit, NEW_CONTENT))
            store(unit + cell.lane_at[<int>INPUT_GATE], i)
            store(unit + cell.lane_at[<int>FORGET_GATE], k)
            store(unit + cell.lane_at[<int>NEW_CONTENT], n)
            store(unit + cell.lane_at[<int>CELL_STATE], fma(k, c, i * n))
        inputs += cell.input_width
        lane += cell.lane_width


cdef inline void gate_output(
    Activation f, Activation g, CellLayout cell, const real* inputs, real* lane, Py_ssize_t count,
    const real* peepholes,
) noexcept nogil:
    """Compute o, and then o * g(c)."""
    cdef Bounds f_limit = argument_limit(f, cell.clip, cell.saturates_nan)
    cdef Bounds g_limit = argument_limit(g, INFINITY, False)
    cdef Py_ssize_t block, at
    cdef real* unit
    cdef vec o, c
    for _ in range(count):
        for block in range(cell.padded // VLEN):
            at = block * VLEN
            unit = lane + at
            o = argument(&cell, inputs + at, unit, OUTPUT_GATE)
            c = load(unit + cell.lane_at[<int>CELL_STATE])
            if peepholes:
                o = fma(load(peepholes + 2 * cell.padded + at), c, o)
            o = activate(f, f_limit, o)
            store(unit + cell.lane_at[<int>OUTPUT_GATE], o)
            store(unit + cell.lane_at[<int>GATED], o * activate(g, g_limit, c))
        inputs += cell.input_width
        lane += cell.lane_width


cdef inline void step_with(
    Activation f, Activation g, const CellLayout* cell, const char* inputs, char* lanes,
    Py_ssize_t count, const char* peepholes,
) noexcept nogil:
    # Two short loops overlap their iterations better than one in which g(c) waits for the gates.
    update_cell_state(f, g, cell[0], <const real*>inputs, <real*>lanes, count, <real*>peepholes)
    gate_output(f, g, cell[0], <const real*>inputs, <real*>lanes, count, <real*>peepholes)


cdef inline bint is_usual(const CellLayout* cell) noexcept nogil:
    """True for sigmoid and tanh with no peepholes, which get an inlined copy of their own."""
    return cell.gate_activation == SIGMOID and cell.activation == TANH and not cell.unit_weights


cdef inline void step(
    const CellLayout* cell, const char* inputs, char* lanes, Py_ssize_t count
) noexcept nogil:
    """Compute the gates, then c = k * c + i * n, and then o * g(c)."""
    if is_usual(cell):
        step_with(SIGMOID, TANH, cell, inputs, lanes, count, NULL)
    else:
        step_with(
            cell.gate_activation, cell.activation, cell, inputs, lanes, count, cell.unit_weights
        )


cdef inline void step_back_with(
    Activation gate_activation, Activation activation, double clip, CellLayout cell, BackStep s,
    const real* peepholes,
) noexcept nogil:
    """Compute the gradients of the gates' arguments, and of the cell state before the step."""
    cdef Curve f = curve_of(gate_activation, clip), g = curve_of(activation, clip)
    cdef Curve unclipped_g = curve_of(activation, INFINITY)
    cdef Bounds no_clip = argument_limit(activation, INFINITY, False)
    cdef Py_ssize_t hidden = cell.hidden, width = cell.padded, span = cell.span
    cdef Py_ssize_t lane, block, at
    cdef const real* saved
    cdef real* carried
    cdef real* gradients
    cdef real* sums = <real*>s.unit_sums
    cdef vec i, k, n, o, c, before, squashed, dm, dc, di, dk, dn, do
    for lane in range(s.count):
        saved = <const real*>s.saved + s.rows[lane] * cell.saved_width
        carried = <real*>s.carried + lane * 3 * span
        gradients = <real*>(s.gradients + lane * s.gradient_stride)
        for block in range(width // VLEN - 1, -1, -1):
            at = block * VLEN
            if cell.flags & PROJECTS:
                dm = load(carried + 2 * span + at)
            else:
                dm = load(carried + at) + load(<const real*>s.grad_y + lane * span + at)
            o = load(saved + cell.saved_at[<int>OUTPUT_GATE] + at)
            c = load(saved + cell.saved_at[<int>CELL_STATE] + at)
            squashed = activate(activation, no_clip, c)
            do = through(f, o, dm * squashed)
            dc = load(carried + span + at) + through(unclipped_g, squashed, dm * o)
            if peepholes:
                dc = fma(do, load(peepholes + 2 * width + at), dc)
            i = load(saved + cell.saved_at[<int>INPUT_GATE] + at)
            k = load(saved + cell.saved_at[<int>FORGET_GATE] + at)
            n = load(saved + cell.saved_at[<int>NEW_CONTENT] + at)
            before = load(<const real*>s.previous + (2 * lane + 1) * span + at)
            di, dk, dn = through(f, i, dc * n), through(f, k, dc * before), through(g, n, dc * i)
            dc = dc * k
            if peepholes:
                dc = fma(di, load(peepholes + at), fma(dk, load(peepholes + width + at), dc))
                add_to(sums + LSTM_GATES * width + at, di * before)
                add_to(sums + (LSTM_GATES + 1) * width + at, dk * before)
                add_to(sums + (LSTM_GATES + 2) * width + at, do * c)
            store(carried + span + at, dc)
            store(gradients + at, di)
            store(gradients + hidden + at, dk)
            store(gradients + 2 * hidden + at, dn)
            store(gradients + 3 * hidden + at, do)
            add_to(sums + at, di)
            add_to(sums + width + at, dk)
            add_to(sums + 2 * width + at, dn)
            add_to(sums + 3 * width + at, do)


cdef inline void step_back(const CellLayout* cell, const BackStep* s) noexcept nogil:
    if is_usual(cell) and cell.clip == INFINITY:
        step_back_with(SIGMOID, TANH, INFINITY, cell[0], s[0], NULL)
    else:
        step_back_with(cell.gate_activation, cell.activation, cell.clip, cell[0], s[0],
                       <const real*>cell.unit_weights)


cdef inline void projection_back(const CellLayout* cell, const BackStep* s) noexcept nogil:
    """Store the gradient of the projection's result, which is h."""
    cdef Py_ssize_t lane, block
    cdef real* gradients
    for lane in range(s.count):
        gradients = <real*>(s.gradients + lane * s.gradient_stride) + cell.gradient_at[1]
        for block in range((cell.lane_width - cell.lane_at[<int>PROJECTED]) // VLEN):
            store(gradients + block * VLEN,
                  load(<const real*>s.carried + lane * 3 * cell.span + block * VLEN)
                  + load(<const real*>s.grad_y + lane * cell.span + block * VLEN))


cdef inline void list_kernels(LstmKernels* kernels) noexcept nogil:
    kernels.gates = StageKernels(forward=step, backward=step_back)
    kernels.projection = StageKernels(forward=NULL, backward=projection_back)
