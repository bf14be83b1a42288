# Runs an elementwise step of a frame plan: a list of instructions, on a strip of vectors at a time.
#
# The strip's running values stay in registers, so a chain of operators is one pass over memory. A
# strip lies along one stream's vectors, or across the same vector of several streams. No number
# depends on another vector, so that choice changes no result.

from libc.math cimport INFINITY, atanf, cosf, powf, sinf
from libc.stdint cimport int32_t

from seqkern._simd cimport plan_table as op
from seqkern._simd.activations cimport activate, argument_limit
from seqkern._simd.cell_table cimport SIGMOID, TANH
from seqkern._simd.functions cimport (
    absolute,
    error_function,
    exponential,
    logarithm,
    maximum,
    minimum,
    round_down,
    round_to_even,
)
from seqkern._simd.plan_table cimport Elementwise, Group, Instruction
from seqkern._simd.softplus cimport log1p_exp_minus_abs
from seqkern._simd.vector cimport (
    REAL_BITS,
    STRIP_VECTORS,
    VLEN,
    at_least,
    fma,
    if_equal,
    if_less,
    load,
    real,
    splat,
    square_root,
    store,
    swap_lanes,
    total,
    vec,
)

# `width` and `across` reach the functions below as constants, which unrolls their loops.
cdef struct Strip:
    int width
    bint across
    real* memory  # of its first stream
    Py_ssize_t stride
    const real* stored


cdef inline real* place(Strip s, const int32_t* addresses, int i) noexcept nogil:
    return s.memory + addresses[0] + i * s.stride if s.across else s.memory + addresses[i]


cdef inline void fetch(Strip s, vec* x, int source, const int32_t* addresses) noexcept nogil:
    cdef int i
    if source == op.MEMORY_VECTOR:
        for i in range(s.width):
            x[i] = load(place(s, addresses, i))
    elif source == op.STORED_VECTOR:
        for i in range(s.width):
            x[i] = load(s.stored + addresses[0 if s.across else i])
    else:
        for i in range(s.width):
            x[i] = splat(place(s, addresses, i)[0])


cdef inline vec vector_maximum(vec v) noexcept nogil:
    v = maximum(v, swap_lanes(v, VLEN // 2))
    v = maximum(v, swap_lanes(v, VLEN // 4))
    v = maximum(v, swap_lanes(v, VLEN // 8))
    return maximum(v, swap_lanes(v, VLEN // 16))


cdef inline vec computed(int operation, vec v, vec x, vec y) noexcept nogil:
    """The running value after an instruction, whose operation must be a constant."""
    cdef vec zero = splat(0), one = splat(1)
    if operation == op.ADD:
        return v + x
    elif operation == op.SUBTRACT:
        return v - x
    elif operation == op.SUBTRACT_FROM:
        return x - v
    elif operation == op.MULTIPLY:
        return v * x
    elif operation == op.DIVIDE:
        return v / x
    elif operation == op.DIVIDE_INTO:
        return x / v
    elif operation == op.MAXIMUM:
        return maximum(v, x)
    elif operation == op.MINIMUM:
        return minimum(v, x)
    elif operation == op.LESS:
        return if_less(v, x, one, zero)
    elif operation == op.GREATER:
        return if_less(x, v, one, zero)
    elif operation == op.EQUAL:
        return if_equal(v, x, one, zero)
    elif operation == op.LEAK:
        return if_less(v, zero, v * x, v)
    elif operation == op.MULTIPLY_ADD:
        return fma(x, y, v)
    elif operation == op.CHOOSE:
        return if_equal(v, zero, y, x)
    elif operation == op.SQUARE:
        return v * v
    elif operation == op.ABSOLUTE:
        return absolute(v)
    elif operation == op.SQUARE_ROOT:
        return square_root(v)
    elif operation == op.ROUND:
        return round_to_even(v)
    elif operation == op.FLOOR:
        return round_down(v)
    elif operation == op.EXPONENTIAL:
        return exponential(v)
    elif operation == op.LOGARITHM:
        return logarithm(v)
    elif operation == op.LOGISTIC:
        return activate(SIGMOID, argument_limit(SIGMOID, INFINITY, False), v)
    elif operation == op.HYPERBOLIC_TANGENT:
        return activate(TANH, argument_limit(TANH, INFINITY, False), v)
    elif operation == op.ERROR_FUNCTION:
        return error_function(v)
    elif operation == op.SOFTPLUS:
        return at_least(v, zero) + log1p_exp_minus_abs(v)
    elif operation == op.VECTOR_SUM:
        return splat(total(v))
    elif operation == op.VECTOR_MAXIMUM:
        return vector_maximum(v)
    return x


cdef inline void apply(Strip s, int operation, vec* v, const vec* x, const vec* y) noexcept nogil:
    cdef int i
    for i in range(s.width):
        v[i] = computed(operation, v[i], x[i], y[i])


cdef inline void apply_by_libm(Strip s, int operation, vec* v, const vec* x) noexcept nogil:
    """Apply one of the rare functions, a number at a time."""
    cdef real numbers[STRIP_VECTORS * VLEN]
    cdef real exponents[STRIP_VECTORS * VLEN]
    cdef int i
    for i in range(s.width):
        store(numbers + i * VLEN, v[i])
        store(exponents + i * VLEN, x[i])
    for i in range(s.width * VLEN):
        if operation == op.POWER:
            numbers[i] = powf(numbers[i], exponents[i])
        elif operation == op.SINE:
            numbers[i] = sinf(numbers[i])
        elif operation == op.COSINE:
            numbers[i] = cosf(numbers[i])
        else:
            numbers[i] = atanf(numbers[i])
    for i in range(s.width):
        v[i] = load(numbers + i * VLEN)


cdef inline void apply_binary(Strip s, int operation, vec* v, const vec* x) noexcept nogil:
    if operation == op.LOAD:
        apply(s, op.LOAD, v, x, x)
    elif operation == op.ADD:
        apply(s, op.ADD, v, x, x)
    elif operation == op.SUBTRACT:
        apply(s, op.SUBTRACT, v, x, x)
    elif operation == op.SUBTRACT_FROM:
        apply(s, op.SUBTRACT_FROM, v, x, x)
    elif operation == op.MULTIPLY:
        apply(s, op.MULTIPLY, v, x, x)
    elif operation == op.DIVIDE:
        apply(s, op.DIVIDE, v, x, x)
    elif operation == op.DIVIDE_INTO:
        apply(s, op.DIVIDE_INTO, v, x, x)
    elif operation == op.MAXIMUM:
        apply(s, op.MAXIMUM, v, x, x)
    elif operation == op.MINIMUM:
        apply(s, op.MINIMUM, v, x, x)
    elif operation == op.LESS:
        apply(s, op.LESS, v, x, x)
    elif operation == op.GREATER:
        apply(s, op.GREATER, v, x, x)
    elif operation == op.EQUAL:
        apply(s, op.EQUAL, v, x, x)
    elif operation == op.LEAK:
        apply(s, op.LEAK, v, x, x)
    else:
        apply_by_libm(s, op.POWER, v, x)


cdef inline void apply_unary(Strip s, int operation, vec* v) noexcept nogil:
    if operation == op.SQUARE:
        apply(s, op.SQUARE, v, v, v)
    elif operation == op.ABSOLUTE:
        apply(s, op.ABSOLUTE, v, v, v)
    elif operation == op.SQUARE_ROOT:
        apply(s, op.SQUARE_ROOT, v, v, v)
    elif operation == op.ROUND:
        apply(s, op.ROUND, v, v, v)
    elif operation == op.FLOOR:
        apply(s, op.FLOOR, v, v, v)
    elif operation == op.EXPONENTIAL:
        apply(s, op.EXPONENTIAL, v, v, v)
    elif operation == op.LOGARITHM:
        apply(s, op.LOGARITHM, v, v, v)
    elif operation == op.LOGISTIC:
        apply(s, op.LOGISTIC, v, v, v)
    elif operation == op.HYPERBOLIC_TANGENT:
        apply(s, op.HYPERBOLIC_TANGENT, v, v, v)
    elif operation == op.ERROR_FUNCTION:
        apply(s, op.ERROR_FUNCTION, v, v, v)
    elif operation == op.SOFTPLUS:
        apply(s, op.SOFTPLUS, v, v, v)
    elif operation == op.VECTOR_SUM:
        apply(s, op.VECTOR_SUM, v, v, v)
    elif operation == op.VECTOR_MAXIMUM:
        apply(s, op.VECTOR_MAXIMUM, v, v, v)
    else:
        apply_by_libm(s, operation, v, v)


cdef inline void run_strip(Strip s, const Elementwise* step, Py_ssize_t first) noexcept nogil:
    """Take the strip that begins at that vector through the instructions, to their STORE."""
    cdef vec v[STRIP_VECTORS]
    cdef vec x[STRIP_VECTORS]
    cdef vec y[STRIP_VECTORS]
    cdef const Instruction* now = <const Instruction*>(step + 1)
    cdef const int32_t* addresses = <const int32_t*>(now + step.instructions) + first
    cdef Py_ssize_t vectors = step.vectors
    cdef int i
    fetch(s, v, now.sources[0], addresses)  # the first is a LOAD
    addresses += vectors
    now += 1
    while now.operation != op.STORE:
        if now.operation < op.MULTIPLY_ADD:
            fetch(s, x, now.sources[0], addresses)
            addresses += vectors
            apply_binary(s, now.operation, v, x)
        elif now.operation < op.SQUARE:
            fetch(s, x, now.sources[0], addresses)
            fetch(s, y, now.sources[1], addresses + vectors)
            addresses += 2 * vectors
            if now.operation == op.MULTIPLY_ADD:
                apply(s, op.MULTIPLY_ADD, v, x, y)
            else:
                apply(s, op.CHOOSE, v, x, y)
        else:
            apply_unary(s, now.operation, v)
        now += 1
    for i in range(s.width):
        store(place(s, addresses, i), v[i])


cdef inline Strip strip_of(Group g, Py_ssize_t stream, int width, bint across) noexcept nogil:
    return Strip(width=width, across=across, memory=<real*>(g.memory + stream * g.stride),
                 stride=g.stride, stored=<const real*>g.stored)


cdef inline void elementwise(const Group* group, const Elementwise* step) noexcept nogil:
    """A last strip overlaps the one before it. That is safe, as no step writes what it reads."""
    cdef Group g = group[0]
    cdef Py_ssize_t vectors = step.vectors, width = STRIP_VECTORS, in_strips = 0
    cdef Py_ssize_t stream, strip, first
    if REAL_BITS != 32:
        return
    if g.streams >= width and vectors < 2 * width and vectors != width:
        for strip in range((g.streams + width - 1) // width):
            stream = min(strip * width, g.streams - width)
            for first in range(vectors):
                run_strip(strip_of(g, stream, STRIP_VECTORS, True), step, first)
        return
    if vectors >= width:
        # A strip costs about as much as three single vectors.
        in_strips = vectors - vectors % width if vectors % width < 3 else vectors
    for stream in range(g.streams):
        for strip in range((in_strips + width - 1) // width):
            first = min(strip * width, vectors - width)
            run_strip(strip_of(g, stream, STRIP_VECTORS, False), step, first)
        for first in range(in_strips, vectors):
            run_strip(strip_of(g, stream, 1, False), step, first)
