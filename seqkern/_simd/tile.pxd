# Multiplies rows by panels, with a tile of sums held in registers.
#
# Every sum is one chain in depth order, whatever the tile's shape. So a row's bits do not depend
# on the rows beside it. Shape and precision reach tile() as constants, which unrolls its loops.

from seqkern._base.platform cimport prefetch, prefetch_far
from seqkern._base.prefetch cimport prefetch_row
from seqkern._simd.integers cimport (
    HAS_INT8,
    HAS_INT16,
    INTEGER_TILE_ROWS,
    dot_pairs,
    dot_quads,
    ints,
    load_ints,
    to_real,
)
from seqkern._simd.table cimport FULL, INT8, INT16, Panels, Precision, Product, words_for
from seqkern._simd.vector cimport (
    PANEL_VECTORS,
    REAL_BITS,
    TILE_ROWS,
    VLEN,
    fma,
    fma_number,
    load,
    real,
    splat,
    store,
    vec,
)

cdef enum:
    TILE_SUMS = TILE_ROWS * PANEL_VECTORS
    PANEL_COLUMNS = PANEL_VECTORS * VLEN
    # Depth per pass: that much of a block's rows stays in the second cache beside the panels.
    BAND_DEPTH = 512
    # A product of one row waits for its weights, unless they are few enough for the first cache.
    CACHED_BYTES = 48 << 10
    # From the third cache, they come a sixth sooner if they are prefetched this far ahead.
    BYTES_AHEAD = 4096
    # Larger products belong to larger models. At 10 MB of weights in all, prefetching no longer
    # helps, and at 25 MB, three panels at a time without it take a third less time.
    MOST_STREAMED_BYTES = 1 << 20

# The position of a tile as it moves down one panel, or a few side by side.
cdef struct Cursor:
    const real* weights
    Py_ssize_t depth
    const char* left
    const char* start
    char* out
    const char* upcoming  # the next panel, of which each tile prefetches a share
    Py_ssize_t upcoming_step
    bint is_streamed  # whether a single row prefetches its weights
    # for integers
    const real* offsets
    const real* column_scales
    const float* row_scales


cdef inline int tallest(Precision precision) noexcept nogil:
    """Return the most rows that a tile can have."""
    return <int>TILE_ROWS if precision == FULL else <int>INTEGER_TILE_ROWS


cdef inline ints add_dot(
    Precision precision, ints total, const real* x, ints weight
) noexcept nogil:
    return dot_quads(total, x, weight) if precision == INT8 else dot_pairs(total, x, weight)


cdef inline void tile(
    Precision precision, Product p, Cursor* at, int rows, int panels, int vectors
) noexcept nogil:
    """Compute one tile of the result, and move the cursor down past its rows.

    The tile has `rows` rows, and `vectors` vectors in each of `panels` neighbouring panels.
    """
    cdef vec sums[TILE_SUMS]
    cdef ints int_sums[TILE_SUMS]  # integer sums; GCC would spill them if they shared `sums`
    cdef const real* weight
    cdef vec x
    cdef real* out
    cdef const real* start
    cdef const real* left
    cdef int width = panels * vectors, i, j, n
    cdef Py_ssize_t k = 0, end = at.depth * p.left_depth_stride
    cdef Py_ssize_t panel_size = at.depth * PANEL_COLUMNS
    cdef const real* weights = at.weights
    if precision == FULL and p.start_is_column:
        for i in range(rows):
            for j in range(width):
                sums[i * width + j] = splat((<const real*>(at.start + i * p.start_stride))[0])
    else:
        for i in range(rows):
            start = <const real*>(at.start + i * p.start_stride)
            for j in range(width):
                if precision == FULL:
                    sums[i * width + j] = load(start + j * VLEN)
                else:
                    int_sums[i * width + j] = load_ints(at.offsets + j * VLEN)
    if precision == FULL and p.add_to_out:
        for i in range(rows):
            prefetch_row(at.out + i * p.out_stride, width * VLEN * sizeof(real))
    while True:  # a loop that might not run would make GCC spill the sums
        for i in range(rows):
            left = <const real*>(at.left + i * p.left_stride + k)
            for j in range(width):
                weight, n = weights + j // vectors * panel_size + j % vectors * VLEN, i * width + j
                if precision == FULL:
                    sums[n] = fma_number(left[0], load(weight), sums[n])
                else:
                    int_sums[n] = add_dot(precision, int_sums[n], left, load_ints(weight))
        if rows == 1 and panels == 1 and at.is_streamed:
            for j in range(width):
                prefetch(<const char*>(weights + j * VLEN) + <int>BYTES_AHEAD)
        weights += vectors * VLEN
        if rows > 2:
            prefetch_far(at.upcoming)
            at.upcoming += at.upcoming_step
        k += p.left_depth_stride
        if k == end:
            break
    for i in range(rows):
        start = <const real*>(at.start + i * p.start_stride)
        out = <real*>(at.out + i * p.out_stride)
        for j in range(width):
            if precision != FULL:
                x = to_real(int_sums[i * width + j]) * load(at.column_scales + j * VLEN)
                x = fma(x, splat(at.row_scales[i]), load(start + j * VLEN))
            elif p.add_to_out:
                x = sums[i * width + j] + load(out + j * VLEN)
            else:
                x = sums[i * width + j]
            store(out + j * VLEN, x)
    at.left += rows * p.left_stride
    at.start += rows * p.start_stride
    at.out += rows * p.out_stride
    if precision != FULL:
        at.row_scales += rows


cdef inline void tiles(
    Precision precision, Product p, Cursor* at, Py_ssize_t count, int rows, int vectors
) noexcept nogil:
    """Compute `count` tiles of one shape down a panel, with some prefetching before each.

    The test of the shape drops, at compile time, the cases that this target never uses.
    """
    if rows <= tallest(precision) and vectors <= PANEL_VECTORS:
        for _ in range(count):
            if p.prefetch and p.prefetch.left:
                p.prefetch.prefetch_some(p.prefetch)
            tile(precision, p, at, rows, 1, vectors)


cdef inline void tiles_of_height(
    Precision precision, Product p, Cursor* at, Py_ssize_t count, Py_ssize_t rows, int vectors
) noexcept nogil:
    if rows == 6:
        tiles(precision, p, at, count, 6, vectors)
    elif rows == 5:
        tiles(precision, p, at, count, 5, vectors)
    elif rows == 4:
        tiles(precision, p, at, count, 4, vectors)
    elif rows == 3:
        tiles(precision, p, at, count, 3, vectors)
    elif rows == 2:
        tiles(precision, p, at, count, 2, vectors)
    else:
        tiles(precision, p, at, count, 1, vectors)


cdef inline void tiles_of_shape(
    Precision precision, Product p, Cursor* at, Py_ssize_t count, Py_ssize_t rows,
    Py_ssize_t vectors,
) noexcept nogil:
    """Call tiles() with its width and height as constants."""
    if vectors == 4:
        tiles_of_height(precision, p, at, count, rows, 4)
    elif vectors == 3:
        tiles_of_height(precision, p, at, count, rows, 3)
    elif vectors == 2:
        tiles_of_height(precision, p, at, count, rows, 2)
    else:
        tiles_of_height(precision, p, at, count, rows, 1)


cdef inline void flat_tile(
    Precision precision, Product p, Cursor* at, Py_ssize_t panels
) noexcept nogil:
    """Compute one or two rows with several panels side by side.

    With one panel, so few rows have too few sums to hide the latency of a multiply-add.
    """
    if p.rows == 2 and tallest(precision) >= 4:
        tile(precision, p, at, 2, 2, PANEL_VECTORS)
    elif panels == 3:
        tile(precision, p, at, 1, 3, PANEL_VECTORS)
    else:
        tile(precision, p, at, 1, 2, PANEL_VECTORS)


cdef inline void multiply_band(
    Precision precision, const Panels* matrix, Product p, Py_ssize_t top, Py_ssize_t depth
) noexcept nogil:
    """Compute the part of a product that uses `depth` rows of the matrix from `top` on."""
    cdef Cursor at
    cdef Py_ssize_t stored = words_for(precision, matrix.depth), most = tallest(precision)
    cdef Py_ssize_t group = 3 if p.rows == 1 else 2 if p.rows == 2 and most >= 4 else 1
    cdef Py_ssize_t whole = (p.stop - p.first) // PANEL_COLUMNS
    cdef Py_ssize_t panel_bytes = stored * PANEL_COLUMNS * sizeof(real)
    # Rows are shared out evenly, since a short last tile would wait on latency. Of `count` tiles,
    # the first `tall` have `height` rows, and the rest have one fewer.
    cdef Py_ssize_t count = (p.rows + most - 1) // most, height = most
    while count * (height - 1) >= p.rows:
        height -= 1
    cdef Py_ssize_t tall = p.rows - count * (height - 1)
    cdef Py_ssize_t low = p.first, high = p.stop, column, panels, columns, part
    at.depth = depth
    # With vectors shorter than a cache line, the loads are the limit, and prefetches add to them.
    at.is_streamed = (sizeof(vec) == 64
                      and <int>CACHED_BYTES < whole * panel_bytes <= <int>MOST_STREAMED_BYTES)
    if p.rows == 1 and at.is_streamed:
        group = 1  # one panel's sums keep up with any cache, and one stream is prefetched best
    at.upcoming_step = min(64, <int>(PANEL_COLUMNS * sizeof(real)) // <int>count + 1)
    while low < high:
        panels = min(group, whole)
        columns = panels * PANEL_COLUMNS
        # The narrow last panel is taken alone, and counts as 0 panels.
        if panels == 0 or p.last_panel_first and high - low > whole * PANEL_COLUMNS:
            panels, columns = 0, high - low - whole * PANEL_COLUMNS
        whole -= panels
        if p.last_panel_first:
            high -= columns
            column = high
        else:
            column = low
            low += columns
        at.weights = <const real*>matrix.data + column * stored + top * columns
        at.upcoming = <const char*>at.weights + (
            -panel_bytes if p.last_panel_first else panel_bytes
        )
        at.left = p.left + top * p.left_depth_stride
        at.start = p.start + column * sizeof(real)
        at.out = p.out + column * sizeof(real)
        at.offsets, at.column_scales, at.row_scales = NULL, NULL, p.left_scales
        if precision != FULL:
            at.offsets = <const real*>(matrix.offsets + column)
            at.column_scales = <const real*>(matrix.scales + column)
        if panels > 1:
            flat_tile(precision, p, &at, panels)
        else:
            for part in range(1 + (tall < count)):
                tiles_of_shape(precision, p, &at, count - tall if part else tall, height - part,
                               columns // VLEN)


cdef inline void multiply(const Panels* matrix, const Product* product) noexcept nogil:
    """Compute a float product. Many rows take a deep matrix in bands, each continuing the sums."""
    cdef Product p = product[0]
    cdef Py_ssize_t top = 0, bands = 1, depth
    if p.rows > TILE_ROWS and not p.add_to_out:
        bands = (matrix.depth + BAND_DEPTH - 1) // BAND_DEPTH
    while bands:
        depth = (matrix.depth - top) // bands if bands > 1 else matrix.depth - top
        multiply_band(FULL, matrix, p, top, depth)
        p.start, p.start_stride, p.start_is_column = p.out, p.out_stride, False
        top, bands = top + depth, bands - 1


cdef inline void multiply_int16(const Panels* matrix, const Product* product) noexcept nogil:
    if REAL_BITS == 32 and HAS_INT16:
        multiply_band(INT16, matrix, product[0], 0, words_for(INT16, matrix.depth))


cdef inline void multiply_int8(const Panels* matrix, const Product* product) noexcept nogil:
    if REAL_BITS == 32 and HAS_INT8:
        multiply_band(INT8, matrix, product[0], 0, words_for(INT8, matrix.depth))
