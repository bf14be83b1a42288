# What a frame plan's steps and their kernels agree on.
#
# A step is a list of 32-bit words. An address counts float32 numbers, from the start of a stream's
# memory or of the plan's stored numbers.

from libc.stdint cimport int32_t

# An instruction changes a running value v. Truth is 1 and falsehood 0.
cdef enum Operation:
    # with one operand, x
    LOAD  # v = x
    STORE  # x = v, at an address in the stream's memory
    ADD
    SUBTRACT  # v - x
    SUBTRACT_FROM  # x - v
    MULTIPLY
    DIVIDE  # v / x
    DIVIDE_INTO  # x / v
    MAXIMUM  # both keep a NaN from either side
    MINIMUM
    LESS  # v < x
    GREATER
    EQUAL
    LEAK  # v * x where v < 0
    POWER
    REMAINDER  # of v / x, with the sign of v
    # with two, x and y
    MULTIPLY_ADD  # v + x * y
    CHOOSE  # x where v is true, else y
    # with none
    SQUARE
    ABSOLUTE
    SQUARE_ROOT
    ROUND  # halves go to even numbers
    FLOOR
    EXPONENTIAL
    LOGARITHM
    LOGISTIC
    HYPERBOLIC_TANGENT
    ERROR_FUNCTION
    SOFTPLUS
    SINE
    COSINE
    ARCTANGENT
    VECTOR_SUM  # of the numbers of each vector
    VECTOR_MAXIMUM
    OPERATIONS

# Where an operand's vector comes from.
cdef enum Source:
    MEMORY_VECTOR
    MEMORY_NUMBER  # repeated to fill a vector
    STORED_VECTOR
    SOURCES

cdef struct Instruction:
    int32_t operation
    int32_t sources[2]

# The head of an elementwise step. Its instructions follow. Then each of their operands in turn has
# an address for every vector.
cdef struct Elementwise:
    int32_t instructions
    int32_t vectors

# The head of a gather. Each vector's target follows, then each one's number of picks, and then all
# the picks.
cdef struct Gather:
    int32_t vectors

# Takes some numbers of one vector. Entry i of the pattern is i to keep what is there, which at
# first is zero, or VLEN + j to take number j.
cdef struct Pick:
    int32_t source
    int32_t pattern  # a stored vector of integers

# The head of a transpose. Each square follows: the addresses of its VLEN rows, and then those that
# its columns go to.
cdef struct Transpose:
    int32_t squares

# Neighbouring numbers to copy.
cdef struct Run:
    int32_t source
    int32_t target
    int32_t length

# The streams that take a step together. Each has a memory of its own.
cdef struct Group:
    float* memory
    Py_ssize_t stride  # numbers from one stream's memory to the next
    Py_ssize_t streams
    const float* stored

cdef struct PlanKernels:
    void (*elementwise)(const Group*, const Elementwise*) noexcept nogil
    # For three instructions: LOAD, a function of the C library, and STORE.
    void (*rare_function)(const Group*, const Elementwise*) noexcept nogil
    void (*gather)(const Group*, const Gather*) noexcept nogil
    void (*transpose)(const Group*, const Transpose*) noexcept nogil
    bint (*holds_nan)(const float*, Py_ssize_t) noexcept nogil  # among whole vectors
    # Arguments: the target, the source, the runs, how many, and whether infinity counts as NaN.
    # True if it copied a NaN.
    bint (*copy_runs)(float*, const float*, const Run*, Py_ssize_t, bint) noexcept nogil


cdef inline int operands_of(int operation) noexcept nogil:
    return 1 if operation < MULTIPLY_ADD else 2 if operation < SQUARE else 0
