"""Checks every address of a frame plan once, so that the engine can trust them.

A step is a list of int32 *words*. Each kind of step has a function here that reads its words in the
same order as the engine does.
"""

import numpy as np

cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t
from numpy cimport NPY_FLOAT32, NPY_INT32, PyArray_BYTES

from seqkern._base.arena cimport round_up
from seqkern._bind.arguments cimport as_array, frozen_copy, kernels_for
from seqkern._bind.cells cimport BoundLayer
from seqkern._bind.dense cimport BoundDense
from seqkern._engine.frames cimport steps as engine
from seqkern._engine.frames.steps cimport MEMORY, Copy, Dense, Lookup, Recurrence, Step
from seqkern._engine.linear.matrix cimport TILE, Matrix, workspace_bytes
from seqkern._engine.rnn.cell cimport Cell, state_width
from seqkern._engine.rnn.layer cimport Layer
from seqkern._simd cimport plan_table as op
from seqkern._simd.plan_table cimport Instruction, Pick, Run, operands_of
from seqkern._simd.table cimport FULL

cnp.import_array()

# The numbers that the planner writes, by name.
STEP_KINDS = {
    "copy": engine.COPY, "elementwise": engine.ELEMENTWISE, "gather": engine.GATHER,
    "transpose": engine.TRANSPOSE, "product": engine.PRODUCT, "recurrence": engine.RECURRENCE,
    "lookup": engine.LOOKUP, "rare_function": engine.RARE_FUNCTION,
}
OPERAND_SOURCES = {
    "vector": op.MEMORY_VECTOR, "number": op.MEMORY_NUMBER, "stored": op.STORED_VECTOR,
}
OPERATIONS = {
    "load": op.LOAD, "store": op.STORE, "add": op.ADD, "subtract": op.SUBTRACT,
    "subtract_from": op.SUBTRACT_FROM, "multiply": op.MULTIPLY, "divide": op.DIVIDE,
    "divide_into": op.DIVIDE_INTO, "maximum": op.MAXIMUM, "minimum": op.MINIMUM, "less": op.LESS,
    "greater": op.GREATER, "equal": op.EQUAL, "leak": op.LEAK, "power": op.POWER,
    "multiply_add": op.MULTIPLY_ADD, "choose": op.CHOOSE, "square": op.SQUARE, "abs": op.ABSOLUTE,
    "sqrt": op.SQUARE_ROOT, "round": op.ROUND, "floor": op.FLOOR, "exp": op.EXPONENTIAL,
    "log": op.LOGARITHM, "sigmoid": op.LOGISTIC, "tanh": op.HYPERBOLIC_TANGENT,
    "erf": op.ERROR_FUNCTION, "softplus": op.SOFTPLUS, "sin": op.SINE, "cos": op.COSINE,
    "atan": op.ARCTANGENT, "remainder": op.REMAINDER,
    "vector_sum": op.VECTOR_SUM, "vector_maximum": op.VECTOR_MAXIMUM,
}
MEMORY_PORT, STRIP_STREAMS = MEMORY, engine.STRIP

# A step's words, as they are read in turn.
cdef struct Words:
    const int32_t* upcoming
    int64_t left


def vector_length():
    """Count the float32 elements in a vector of the target in use."""
    return kernels_for(NPY_FLOAT32).vlen


def lane_layout(BoundLayer bound not None):
    """Return how many numbers a layer's lane holds, and where each of its states begins there."""
    cdef const Cell* cell = &bound.layer.cell
    places = [cell.layout.lane_at[cell.states[i]] for i in range(cell.state_count)]
    return cell.layout.lane_width, places


cdef inline int require(bint holds) except -1:
    if not holds:
        raise ValueError("a step of the plan is malformed, or reaches outside its memory")
    return 0


cdef const int32_t* take(Words* words, int64_t count, size_t each=sizeof(int32_t)) except NULL:
    """Read that many items of `each` bytes."""
    cdef const int32_t* first = words.upcoming
    cdef int64_t size = count * <int64_t>(each // sizeof(int32_t))
    require(0 <= size <= words.left)
    words.upcoming, words.left = first + size, words.left - size
    return first


cdef int check_rows(
    int64_t address, int64_t rows, int64_t stride, int64_t width, int64_t size
) except -1:
    """Check that strided rows lie within `size` numbers. As doubles, no product overflows."""
    return require(address >= 0 and rows >= 1 and stride >= 0 and width >= 0
                   and address + (rows - 1.0) * stride + width <= size)


cdef int check_addresses(Words* words, int64_t count, int64_t width, int64_t size) except -1:
    """Read `count` addresses, and check that `width` numbers from each lie within `size`."""
    cdef const int32_t* addresses = take(words, count)
    cdef Py_ssize_t i
    for i in range(count):
        require(0 <= addresses[i] <= size - width)
    return 0


cdef int check_copy(BoundPlan bound, Words* words) except -1:
    cdef const Copy* step = <const Copy*>take(words, 1, sizeof(Copy))
    cdef const Run* runs = <const Run*>take(words, step.runs, sizeof(Run))
    cdef Py_ssize_t ports = len(bound.port_sizes), i
    require(MEMORY <= step.source_port < ports)
    require(step.target_port == MEMORY or bound.inputs <= step.target_port < ports)
    cdef int64_t source_size, target_size
    source_size, target_size = [
        bound.plan.memory if port == MEMORY else bound.port_sizes[port]
        for port in (step.source_port, step.target_port)
    ]
    for i in range(step.runs):
        require(runs[i].length >= 1)
        check_rows(runs[i].source, 1, 0, runs[i].length, source_size)
        check_rows(runs[i].target, 1, 0, runs[i].length, target_size)
    return 0


cdef int check_elementwise(BoundPlan bound, Words* words, bint is_rare) except -1:
    cdef int64_t count = take(words, 1)[0], vectors = take(words, 1)[0], i
    cdef const Instruction* listed = <const Instruction*>take(words, count, sizeof(Instruction))
    cdef int64_t vlen = bound.plan.kernels.vlen
    cdef int source, k
    require(count >= 2 and listed[0].operation == op.LOAD)
    require(listed[count - 1].operation == op.STORE)
    require(not is_rare or count == 3 and operands_of(listed[1].operation) < 2)
    for i in range(count):
        require(0 <= listed[i].operation < op.OPERATIONS)
        require(listed[i].operation != op.STORE or listed[i].sources[0] == op.MEMORY_VECTOR)
        for k in range(operands_of(listed[i].operation)):
            source = listed[i].sources[k]
            require(0 <= source < op.SOURCES)
            check_addresses(
                words, vectors, 1 if source == op.MEMORY_NUMBER else vlen,
                bound.stored.shape[0] if source == op.STORED_VECTOR else bound.plan.memory,
            )
    return 0


cdef int check_gather(BoundPlan bound, Words* words) except -1:
    cdef int64_t vectors = take(words, 1)[0], vlen = bound.plan.kernels.vlen, i, k
    check_addresses(words, vectors, vlen, bound.plan.memory)
    cdef const int32_t* counts = take(words, vectors)
    cdef const Pick* picks
    for i in range(vectors):
        picks = <const Pick*>take(words, counts[i], sizeof(Pick))
        for k in range(counts[i]):
            check_rows(picks[k].source, 1, 0, vlen, bound.plan.memory)
            check_rows(picks[k].pattern, 1, 0, vlen, bound.stored.shape[0])
    return 0


cdef int check_transpose(BoundPlan bound, Words* words) except -1:
    cdef int64_t squares = take(words, 1)[0], vlen = bound.plan.kernels.vlen
    return check_addresses(words, squares * 2 * vlen, vlen, bound.plan.memory)


cdef void make_room_for(BoundPlan bound, const Matrix* matrix, Py_ssize_t rows) noexcept:
    """Enlarge the plan's workspace to suit a product of `rows` rows, or of the largest group."""
    rows = max(rows, bound.plan.largest_group)
    bound.plan.workspace = max(bound.plan.workspace, workspace_bytes(matrix, rows))


cdef int check_product(BoundPlan bound, Words* words, BoundDense dense) except -1:
    cdef const Dense* step = <const Dense*>take(words, 1, sizeof(Dense))
    cdef const Matrix* matrix = &dense.layer.matrix
    require(dense.kind == NPY_FLOAT32 and matrix.depth >= 1 and step.depth_stride >= 1)
    if matrix.precision != FULL or matrix.backend != TILE:  # only the float tile takes any strides
        require(step.depth_stride == 1 and step.row_stride >= matrix.depth)
    check_rows(step.left, step.rows, step.row_stride, (matrix.depth - 1) * step.depth_stride + 1,
               bound.plan.memory)
    check_rows(step.out, step.rows, matrix.columns, matrix.columns, bound.plan.memory)
    make_room_for(bound, matrix, step.rows)
    return 0


cdef int check_recurrence(BoundPlan bound, Words* words, BoundLayer recurrent) except -1:
    cdef const Recurrence* step = <const Recurrence*>take(words, 1, sizeof(Recurrence))
    cdef const Layer* layer = &recurrent.layer
    cdef int64_t vlen = bound.plan.kernels.vlen, memory = bound.plan.memory
    cdef int64_t rows = <int64_t>step.length * step.sequences
    cdef int64_t inputs = layer.cell.layout.input_width, lane = layer.cell.layout.lane_width
    cdef int64_t width = round_up(state_width(&layer.cell, 0), vlen)
    cdef int index
    require(recurrent.kind == NPY_FLOAT32 and recurrent.owns_memory and step.length >= 1)
    check_rows(step.inputs, rows, inputs, inputs + vlen, memory)  # the last vector may overrun
    check_rows(step.lanes, step.sequences, lane, lane, memory)
    check_rows(step.out, rows, width, width, memory)
    for index in range(layer.cell.stage_count):
        make_room_for(bound, &layer.matrices[index], step.sequences)
    return 0


cdef int check_lookup(BoundPlan bound, Words* words) except -1:
    cdef const Lookup* step = <const Lookup*>take(words, 1, sizeof(Lookup))
    check_addresses(words, step.indices, 1, bound.plan.memory)
    check_rows(step.table, step.rows, step.width, step.width, bound.stored.shape[0])
    check_rows(step.out, step.indices, step.out_stride, step.width, bound.plan.memory)
    bound.has_lookups = True
    return 0


cdef int check_prefetched(BoundPlan bound, const Step* step) except -1:
    cdef Words words = Words(step.prefetched, step.prefetched_count)
    return check_addresses(&words, words.left, 1, bound.port_sizes[bound.plan.state_port])


cdef ndarray own_words(words):
    return frozen_copy(as_array(words, "words"), "words", NPY_INT32)


cdef Step read_step(BoundPlan bound, int kind, ndarray array, layer) except *:
    """Check one step's words, and describe the step to the engine."""
    cdef Words words = Words(<const int32_t*>PyArray_BYTES(array), cnp.PyArray_SIZE(array))
    cdef Step step = Step(kind=engine.COPY, words=words.upcoming, layer=NULL, prefetched=NULL,
                          prefetched_count=0)
    if kind == engine.COPY:
        check_copy(bound, &words)
    elif kind == engine.ELEMENTWISE or kind == engine.RARE_FUNCTION:
        check_elementwise(bound, &words, kind == engine.RARE_FUNCTION)
    elif kind == engine.GATHER:
        check_gather(bound, &words)
    elif kind == engine.TRANSPOSE:
        check_transpose(bound, &words)
    elif kind == engine.PRODUCT and isinstance(layer, BoundDense):
        check_product(bound, &words, layer)
        step.layer = &(<BoundDense>layer).layer
    elif kind == engine.RECURRENCE and isinstance(layer, BoundLayer):
        check_recurrence(bound, &words, layer)
        step.layer = &(<BoundLayer>layer).layer
    else:
        require(kind == engine.LOOKUP)
        check_lookup(bound, &words)
    require(words.left == 0)
    step.kind = <engine.StepKind>kind
    return step


@cython.final
cdef class BoundPlan:
    """Checks a plan's steps, and owns them.

    Each is (kind, words, layer, places in the state to prefetch). The first `inputs` ports are only
    read, and the last one is the state.
    """

    def __cinit__(
        self, steps, stored, *, int memory, port_sizes, Py_ssize_t inputs, int largest_group,
        double nanoseconds,
    ):
        require(memory >= 0 and largest_group >= 1 and nanoseconds > 0 and inputs >= 0)
        self.stored = aligned_copy(as_array(stored, "stored"))
        self.port_sizes, self.inputs = tuple([int(size) for size in port_sizes]), inputs
        require(inputs < len(self.port_sizes))
        self.plan.state_port = len(self.port_sizes) - 1
        self.plan.kernels, self.plan.memory = kernels_for(NPY_FLOAT32), memory
        self.plan.stored = <const float*>PyArray_BYTES(self.stored)
        self.plan.largest_group, self.plan.nanoseconds = largest_group, nanoseconds
        listed = list(steps)
        cdef ndarray table = np.zeros(len(listed) * sizeof(Step), np.uint8)
        cdef Step* read = <Step*>PyArray_BYTES(table)
        cdef Py_ssize_t i
        self.kept = [table]
        for i, (kind, words, layer, places) in enumerate(listed):
            words, places = own_words(words), own_words(places)
            read[i] = read_step(self, kind, words, layer)
            read[i].prefetched = <const int32_t*>PyArray_BYTES(places)
            read[i].prefetched_count = cnp.PyArray_SIZE(places)
            check_prefetched(self, &read[i])
            self.kept += [words, layer, places]
        self.plan.steps, self.plan.step_count = read, len(listed)


cdef ndarray aligned_copy(ndarray numbers):
    """Copy the bits of float32 numbers to the start of a cache line."""
    cdef Py_ssize_t size = cnp.PyArray_SIZE(numbers)
    cdef ndarray roomy = np.empty(size + 16, np.float32)
    cdef Py_ssize_t skipped = (-<size_t>PyArray_BYTES(roomy)) % 64 // sizeof(float)
    np.copyto(roomy[skipped : skipped + size], numbers, "no")
    return roomy[skipped : skipped + size]
