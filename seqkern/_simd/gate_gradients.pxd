# The elementwise part of one GRU step, backwards.
#
# Saved rows and gradient rows have no padding. So a row's last vector reads some numbers of the
# next slot and writes over them: blocks go from last to first, and slots from first to last, which
# puts the right values back.

from libc.math cimport INFINITY

from seqkern._loops.platform cimport prefetch
from seqkern._simd.activations cimport Bounds, activate, argument_limit
from seqkern._simd.table cimport (
    CANDIDATE,
    LANE_SLOTS,
    MIXED,
    RELU,
    RESET,
    SIGMOID,
    TANH,
    UPDATE,
    Activation,
    BackStep,
    GateRule,
)
from seqkern._simd.vector cimport LANES, fma, if_less, load, real, splat, store, vec

# An activation, and the results at which its argument was clipped.
cdef struct Curve:
    Activation kind
    bint clipped
    vec low
    vec high


cdef inline Curve curve_of(Activation kind, double clip) noexcept nogil:
    cdef Bounds limit = argument_limit(kind, clip)
    return Curve(kind, kind == RELU or clip != INFINITY, activate(kind, limit, limit.low),
                 activate(kind, limit, limit.high))


cdef inline vec through(Curve curve, vec result, vec gradient) noexcept nogil:
    """The gradient of an activation's argument, given its result and the result's gradient."""
    if curve.kind == SIGMOID:
        gradient = gradient * result * (splat(1) - result)
    elif curve.kind == TANH:
        gradient = gradient * fma(-result, result, splat(1))
    if curve.clipped:
        # A product, not a choice, so that a NaN gradient stays NaN.
        gradient = gradient * if_less(
            curve.low, result, if_less(result, curve.high, splat(1), splat(0)), splat(0)
        )
    return gradient


cdef inline void add_to(real* target, vec v) noexcept nogil:
    store(target, load(target) + v)


cdef inline void step_back_with(
    Curve f, Curve g, GateRule rule, BackStep s, bint candidate_only
) noexcept nogil:
    cdef Py_ssize_t hidden = rule.hidden, width = rule.padded, lane, block, at, slot, later
    cdef const real* saved
    cdef const real* upcoming
    cdef real* carried
    cdef real* inner
    cdef real* outer
    cdef real* sums = <real*>s.bias_sums
    cdef vec r, z, n, h, dh, dr, dz, dn, dm
    for lane in range(s.count):
        saved = <const real*>s.saved + s.rows[lane] * LANE_SLOTS * hidden
        later = s.rows[min(lane + 2, s.rows_known - 1)]
        upcoming = <const real*>s.saved + later * LANE_SLOTS * hidden
        carried = <real*>s.lanes + lane * 2 * width
        outer = <real*>(s.gates + lane * s.gate_stride)
        inner = outer + 3 * width + LANES
        for block in range(width // LANES - 1, -1, -1):
            at = block * LANES
            for slot in range(CANDIDATE + 1):
                prefetch(upcoming + slot * hidden + at)
            z, n = load(saved + UPDATE * hidden + at), load(saved + CANDIDATE * hidden + at)
            h = load(<const real*>s.previous + lane * width + at)
            dh = load(carried + at) + load(<const real*>s.grad_y + lane * width + at)
            if rule.update_keeps_state:
                dz, dn, dh = dh * (h - n), dh * (splat(1) - z), dh * z
            else:
                dz, dn, dh = dh * (n - h), dh * z, dh * (splat(1) - z)
            dn = through(g, n, dn)
            if candidate_only:
                store(outer + at, dn)
                continue
            r, dz = load(saved + RESET * hidden + at), through(f, z, dz)
            if rule.reset_after:
                dr, dm = through(f, r, dn * load(saved + MIXED * hidden + at)), dn * r
                store(inner + at, dr)
                store(inner + hidden + at, dz)
                store(inner + 2 * hidden + at, dm)
                add_to(sums + 3 * width + at, dm)
            else:
                dm = load(carried + width + at)
                dr, dh = through(f, r, dm * h), fma(dm, r, dh)
            store(carried + at, dh)
            store(outer + at, dr)
            store(outer + hidden + at, dz)
            store(outer + 2 * hidden + at, dn)
            add_to(sums + at, dr)
            add_to(sums + width + at, dz)
            add_to(sums + 2 * width + at, dn)


cdef inline void step_back(
    const GateRule* rule, const BackStep* step, bint candidate_only
) noexcept nogil:
    if (rule.gate_activation == SIGMOID and rule.activation == TANH and rule.clip == INFINITY
            and rule.reset_after):
        step_back_with(curve_of(SIGMOID, INFINITY), curve_of(TANH, INFINITY), rule[0], step[0],
                       False)
    else:
        step_back_with(curve_of(rule.gate_activation, rule.clip),
                       curve_of(rule.activation, rule.clip), rule[0], step[0], candidate_only)
