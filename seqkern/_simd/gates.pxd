# The elementwise part of a GRU step, on `count` lanes.
#
# It takes two passes because the candidate may need a product in between. A gate's last vector may
# run on into other numbers of `projected`; they end up in the lane's padding, and in no result.

from seqkern._simd.activations cimport Bounds, activate, argument_limit
from seqkern._simd.table cimport (
    CANDIDATE,
    LANE_SLOTS,
    MIXED,
    RESET,
    SIGMOID,
    STATE,
    TANH,
    UPDATE,
    Activation,
    GateRule,
)
from seqkern._simd.vector cimport LANES, fma, load, real, splat, store, vec


cdef inline void open_gates_with(
    Activation f, GateRule rule, const real* projected, real* lane, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t width = rule.padded, block
    cdef Bounds limit = argument_limit(f, rule.clip)
    cdef const real* x
    cdef real* unit
    cdef vec r, z
    for _ in range(count):
        for block in range(width // LANES):
            x, unit = projected + block * LANES, lane + block * LANES
            r = activate(f, limit, load(x + rule.reset_at) + load(unit + RESET * width))
            z = activate(f, limit, load(x + rule.update_at) + load(unit + UPDATE * width))
            store(unit + RESET * width, r)
            store(unit + UPDATE * width, z)
            if not rule.reset_after:
                store(unit + MIXED * width, r * load(unit + STATE * width))
        projected += rule.projected_width
        lane += LANE_SLOTS * width


cdef inline void update_state_with(
    Activation g, GateRule rule, const real* projected, real* lane, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t width = rule.padded, block
    cdef Bounds limit = argument_limit(g, rule.clip)
    cdef real* unit
    cdef vec n, z, h
    for _ in range(count):
        for block in range(width // LANES):
            unit = lane + block * LANES
            n = load(projected + rule.candidate_at + block * LANES)
            if rule.reset_after:
                n = fma(load(unit + RESET * width), load(unit + MIXED * width), n)
            else:
                n = n + load(unit + CANDIDATE * width)
            n = activate(g, limit, n)
            z, h = load(unit + UPDATE * width), load(unit + STATE * width)
            # Not n + z * (h - n): a closed gate must hold the state to the last bit.
            if rule.update_keeps_state:
                h = fma(splat(1) - z, n, z * h)
            else:
                h = fma(z, n, (splat(1) - z) * h)
            store(unit + CANDIDATE * width, n)
            store(unit + STATE * width, h)
        projected += rule.projected_width
        lane += LANE_SLOTS * width


cdef inline void open_gates(
    const GateRule* rule, const char* projected, char* lanes, Py_ssize_t count
) noexcept nogil:
    """Turn U h + c, in RESET and UPDATE, into the gates r and z."""
    if rule.gate_activation == SIGMOID:
        open_gates_with(SIGMOID, rule[0], <const real*>projected, <real*>lanes, count)
    else:
        open_gates_with(rule.gate_activation, rule[0], <const real*>projected, <real*>lanes, count)


cdef inline void update_state(
    const GateRule* rule, const char* projected, char* lanes, Py_ssize_t count
) noexcept nogil:
    """Compute the candidate n and blend it into the state."""
    if rule.activation == TANH:
        update_state_with(TANH, rule[0], <const real*>projected, <real*>lanes, count)
    else:
        update_state_with(rule.activation, rule[0], <const real*>projected, <real*>lanes, count)
