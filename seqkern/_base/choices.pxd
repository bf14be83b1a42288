# The constants of the rules that pick between two ways to do the same work.
#
# They were measured on Zen 4 and Zen 5. `python -m bench.compare choices` times each rule against
# the way that it does not take, and lists where it is wrong.

# Each rule is named for the way that it takes when true. The other way follows the name.
cdef enum Choice:
    INTEGERS  # or float32, where integers were asked for
    DOT_PRODUCTS  # or the tile, for a few outputs
    BLAS_IN_PLACE  # or packing, for weights that serve one call
    TRANSPOSED_LANES  # or plain ones, for a narrow cell
    SPLIT_PRODUCTS  # or whole sequences, for each thread
    CHOICES

cdef enum:
    # INTEGERS: in a smaller matrix, scaling the rows costs more than integers save.
    LEAST_INTEGER_DEPTH = 32
    LEAST_INTEGER_COLUMNS = 48
    LEAST_INTEGER_WEIGHTS = 6144

    # DOT_PRODUCTS: summing the elements of a vector costs about this many multiply-adds.
    PER_DOT_PRODUCT = 14

    # BLAS_IN_PLACE: below this many weights, a call's fixed cost outweighs its arithmetic.
    LEAST_FOR_BLAS = 96 * 96

    # TRANSPOSED_LANES: from this width on, plain lanes are full enough, and their tile is quicker.
    LEAST_PLAIN_WIDTH = 32
    # Below it, these costs decide, in units of one vector multiply-add.
    PER_ACTIVATION = 14  # of a vector
    PER_TRANSPOSE = 8  # of up to one vector's worth of a row
    PER_PLAIN_ROW = 25  # copies, and loops of one or two turns
    PER_STEP = 500  # calls

    # SPLIT_PRODUCTS: each thread must read this much of the weights, to repay waiting at a barrier.
    LEAST_SPLIT_BYTES = 96 * 1024
    # With more threads, exchanging the results costs more than the smaller parts save.
    MOST_SPLITS = 8
    # With this many lanes each, threads run near the peak on sequences of their own.
    LANES_FOR_THE_PEAK = 3
    # So do fewer lanes, if the weights stay in a core's own cache.
    MOST_BYTES_IN_OWN_CACHE = 768 * 1024

cdef bint decide(Choice choice, bint by_rule) noexcept nogil
