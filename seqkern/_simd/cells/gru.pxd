# The elementwise part of a GRU step, forwards and backwards.
#
# A gate's last vector may run on into other numbers of the input row. They end up in the lane's
# padding, and in no result.
#
# A function named `_with` is the body of a kernel. Its callers pass the usual options as constants,
# so that they get an inlined copy without branches on those.

from libc.math cimport INFINITY

from seqkern._simd.activations cimport Bounds, Curve, activate, argument_limit, curve_of, through
from seqkern._simd.cell_table cimport SIGMOID, TANH, Activation, BackStep, CellLayout, StageKernels
from seqkern._simd.cells.gru_table cimport (
    CANDIDATE,
    CANDIDATE_GATE,
    MIXED,
    MIXED_SUM,
    RESET,
    RESET_AFTER,
    STATE,
    UPDATE,
    UPDATE_KEEPS_STATE,
    GruKernels,
)
from seqkern._simd.vector cimport VLEN, add_to, fma, load, real, splat, store, vec


cdef inline void open_gates_with(
    Activation f, CellLayout cell, const real* inputs, real* lane, Py_ssize_t count, bint mix
) noexcept nogil:
    cdef Py_ssize_t block
    cdef Bounds limit = argument_limit(f, cell.clip, cell.saturates_nan)
    cdef const real* x
    cdef real* unit
    cdef vec r, z
    for _ in range(count):
        for block in range(cell.padded // VLEN):
            x, unit = inputs + block * VLEN, lane + block * VLEN
            r = load(x + cell.gate_at[<int>RESET]) + load(unit + cell.product_at[<int>RESET])
            z = load(x + cell.gate_at[<int>UPDATE]) + load(unit + cell.product_at[<int>UPDATE])
            r, z = activate(f, limit, r), activate(f, limit, z)
            store(unit + cell.lane_at[<int>RESET], r)
            store(unit + cell.lane_at[<int>UPDATE], z)
            if mix:
                store(unit + cell.lane_at[<int>MIXED], r * load(unit + cell.lane_at[<int>STATE]))
        inputs += cell.input_width
        lane += cell.lane_width


cdef inline void update_state_with(
    Activation g, CellLayout cell, const real* inputs, real* lane, Py_ssize_t count,
    bint reset_after,
) noexcept nogil:
    cdef Py_ssize_t block
    cdef Bounds limit = argument_limit(g, cell.clip, cell.saturates_nan)
    cdef real* unit
    cdef vec n, z, h, mixed
    for _ in range(count):
        for block in range(cell.padded // VLEN):
            unit = lane + block * VLEN
            n = load(inputs + cell.gate_at[<int>CANDIDATE_GATE] + block * VLEN)
            if reset_after:
                mixed = load(unit + cell.product_at[<int>MIXED])
                store(unit + cell.lane_at[<int>MIXED], mixed)
                n = fma(load(unit + cell.lane_at[<int>RESET]), mixed, n)
            else:
                n = n + load(unit + cell.lane_at[<int>CANDIDATE])
            n = activate(g, limit, n)
            z, h = load(unit + cell.lane_at[<int>UPDATE]), load(unit + cell.lane_at[<int>STATE])
            # Not n + z * (h - n): a closed gate must hold the state to the last bit.
            if cell.flags & UPDATE_KEEPS_STATE:
                h = fma(splat(1) - z, n, z * h)
            else:
                h = fma(z, n, (splat(1) - z) * h)
            store(unit + cell.lane_at[<int>CANDIDATE], n)
            store(unit + cell.lane_at[<int>STATE], h)
        inputs += cell.input_width
        lane += cell.lane_width


cdef inline void open_gates(
    const CellLayout* cell, const char* inputs, char* lanes, Py_ssize_t count
) noexcept nogil:
    """Compute the gates r, z = f(W x + b + U h + c), and unless reset_after, r * h too."""
    cdef bint mix = not cell.flags & RESET_AFTER
    if cell.gate_activation == SIGMOID:
        open_gates_with(SIGMOID, cell[0], <const real*>inputs, <real*>lanes, count, mix)
    else:
        open_gates_with(
            cell.gate_activation, cell[0], <const real*>inputs, <real*>lanes, count, mix
        )


cdef inline void update_state(
    const CellLayout* cell, const char* inputs, char* lanes, Py_ssize_t count
) noexcept nogil:
    """Compute n = g(Wn x + bn + its recurrent term), and then h = z * h + (1 - z) * n.

    Without UPDATE_KEEPS_STATE, z and 1 - z change places.
    """
    cdef bint after = cell.flags & RESET_AFTER
    if cell.activation == TANH:
        update_state_with(TANH, cell[0], <const real*>inputs, <real*>lanes, count, after)
    else:
        update_state_with(cell.activation, cell[0], <const real*>inputs, <real*>lanes, count, after)


cdef inline void whole_step(
    const CellLayout* cell, const char* inputs, char* lanes, Py_ssize_t count
) noexcept nogil:
    # Two short loops overlap their iterations better than one in which n waits for r.
    open_gates(cell, inputs, lanes, count)
    update_state(cell, inputs, lanes, count)


cdef inline void step_back_with(
    Curve f, Curve g, CellLayout cell, BackStep s, bint reset_after, bint candidate_only
) noexcept nogil:
    """Compute the gradients of the gates' arguments, and the part of h's that skips the product.

    With `candidate_only`, store only the candidate's. Unless reset_after, the reset gate's gradient
    needs that to go back through Un first.
    """
    cdef Py_ssize_t hidden = cell.hidden, width = cell.padded, lane, block, at
    cdef const real* saved
    cdef real* carried
    cdef real* of_inputs
    cdef real* of_product
    cdef real* sums = <real*>s.unit_sums
    cdef vec r, z, n, h, dh, dr, dz, dn, dm
    for lane in range(s.count):
        saved = <const real*>s.saved + s.rows[lane] * cell.saved_width
        carried = <real*>s.carried + lane * 2 * width
        of_inputs = <real*>(s.gradients + lane * s.gradient_stride)
        of_product = of_inputs + cell.gradient_at[0]
        for block in range(width // VLEN - 1, -1, -1):
            at = block * VLEN
            z = load(saved + cell.saved_at[<int>UPDATE] + at)
            n = load(saved + cell.saved_at[<int>CANDIDATE] + at)
            h = load(<const real*>s.previous + lane * width + at)
            dh = load(carried + at) + load(<const real*>s.grad_y + lane * width + at)
            if cell.flags & UPDATE_KEEPS_STATE:
                dz, dn, dh = dh * (h - n), dh * (splat(1) - z), dh * z
            else:
                dz, dn, dh = dh * (n - h), dh * z, dh * (splat(1) - z)
            dn = through(g, n, dn)
            if candidate_only:
                store(of_inputs + 2 * hidden + at, dn)
                continue
            r, dz = load(saved + cell.saved_at[<int>RESET] + at), through(f, z, dz)
            if reset_after:
                dr, dm = through(f, r, dn * load(saved + cell.saved_at[<int>MIXED] + at)), dn * r
                store(of_product + at, dr)
                store(of_product + hidden + at, dz)
                store(of_product + 2 * hidden + at, dm)
                add_to(sums + MIXED_SUM * width + at, dm)
            else:
                dm = load(carried + width + at)
                dr, dh = through(f, r, dm * h), fma(dm, r, dh)
            store(carried + at, dh)
            store(of_inputs + at, dr)
            store(of_inputs + hidden + at, dz)
            store(of_inputs + 2 * hidden + at, dn)
            add_to(sums + at, dr)
            add_to(sums + width + at, dz)
            add_to(sums + 2 * width + at, dn)


cdef inline void step_back(const CellLayout* cell, const BackStep* step) noexcept nogil:
    if (cell.gate_activation == SIGMOID and cell.activation == TANH and cell.clip == INFINITY
            and cell.flags & RESET_AFTER):
        step_back_with(curve_of(SIGMOID, INFINITY), curve_of(TANH, INFINITY), cell[0], step[0],
                       True, False)
    else:
        step_back_with(curve_of(cell.gate_activation, cell.clip),
                       curve_of(cell.activation, cell.clip), cell[0], step[0],
                       cell.flags & RESET_AFTER, False)


cdef inline void candidate_back(const CellLayout* cell, const BackStep* step) noexcept nogil:
    cdef Curve g = curve_of(cell.activation, cell.clip)
    step_back_with(g, g, cell[0], step[0], False, True)


cdef inline void list_kernels(GruKernels* kernels) noexcept nogil:
    kernels.whole_step = StageKernels(forward=whole_step, backward=step_back)
    kernels.gates = StageKernels(forward=open_gates, backward=step_back)
    kernels.candidate = StageKernels(forward=update_state, backward=candidate_back)
