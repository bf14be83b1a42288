# Runs an elementwise step of a frame plan: a list of instructions, on a strip of vectors at a time.
#
# The strip's running values stay in registers, so a chain of operators is one pass over memory.

from libc.math cimport INFINITY, atanf, cosf, fmodf, powf, sinf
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
from seqkern._simd.strips cimport (
    Strip,
    first_of_strip,
    place,
    strip_across,
    strip_along,
    strips_over,
)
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
    swap_elements,
    total,
    vec,
)


cdef inline void fetch(Strip s, vec* x, int source, const int32_t* addresses) noexcept nogil:
    """Load one operand into `x`, for every vector of the strip."""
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
    """Give every element the vector's maximum, or NaN if it has one."""
    v = maximum(v, swap_elements(v, VLEN // 2))
    v = maximum(v, swap_elements(v, VLEN // 4))
    v = maximum(v, swap_elements(v, VLEN // 8))
    return maximum(v, swap_elements(v, VLEN // 16))


cdef inline vec computed(int operation, vec v, vec x, vec y) noexcept nogil:
    """Return the running value after an instruction, whose operation must be a constant."""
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


cdef inline void apply_binary(Strip s, int operation, vec* v, const vec* x) noexcept nogil:
    """Call apply() with the operation as a constant, so that a strip branches only once."""
    if operation == op.ADD:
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
    else:
        apply(s, op.LEAK, v, x, x)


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
    else:
        apply(s, op.VECTOR_MAXIMUM, v, v, v)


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


cdef inline void run_by_libm(Group g, const Elementwise* step) noexcept nogil:
    """Run a step of one rare function through the C library, a number at a time.

    It stands apart from run_strip(), whose registers the calls would spill.
    """
    cdef const Instruction* listed = <const Instruction*>(step + 1)
    cdef const int32_t* addresses = <const int32_t*>(listed + step.instructions)
    cdef int operation = listed[1].operation, operands = op.operands_of(operation), i
    cdef Py_ssize_t stream, first
    cdef vec v, x = splat(0)
    cdef real* numbers = <real*>&v
    cdef Strip s
    for stream in range(g.streams):
        s = strip_along(g, stream, 1)
        for first in range(step.vectors):
            fetch(s, &v, listed[0].sources[0], addresses + first)
            if operands:
                fetch(s, &x, listed[1].sources[0], addresses + step.vectors + first)
            for i in range(VLEN):
                if operation == op.POWER:
                    numbers[i] = powf(numbers[i], (<real*>&x)[i])
                elif operation == op.REMAINDER:
                    numbers[i] = fmodf(numbers[i], (<real*>&x)[i])
                elif operation == op.SINE:
                    numbers[i] = sinf(numbers[i])
                elif operation == op.COSINE:
                    numbers[i] = cosf(numbers[i])
                else:
                    numbers[i] = atanf(numbers[i])
            store(place(s, addresses + (1 + operands) * step.vectors + first, 0), v)


cdef inline void run_by_strips(Group g, const Elementwise* step) noexcept nogil:
    """Run a step on a group: by strips across streams, and then along each stream left over."""
    cdef Py_ssize_t vectors = step.vectors, along = strips_over(vectors), stream, strip, first
    cdef Py_ssize_t across = strips_over(g.streams)
    for strip in range(across):
        for first in range(vectors):
            run_strip(strip_across(g, strip), step, first)
    for stream in range(across * STRIP_VECTORS, g.streams):
        for strip in range(along):
            run_strip(strip_along(g, stream, STRIP_VECTORS), step, first_of_strip(strip, vectors))
        for first in range(along * STRIP_VECTORS, vectors):
            run_strip(strip_along(g, stream, 1), step, first)


cdef inline void elementwise(const Group* group, const Elementwise* step) noexcept nogil:
    if REAL_BITS == 32:
        run_by_strips(group[0], step)


cdef inline void rare_function(const Group* group, const Elementwise* step) noexcept nogil:
    if REAL_BITS == 32:
        run_by_libm(group[0], step)
