# Matrix products on panels, by a tile of sums held in registers.
#
# Every sum is one chain of fma() in depth order, whatever the tile's shape. So a row's bits do
# not depend on the rows beside it. Shapes reach tile() as constants, which unrolls its loops.

from seqkern._loops.platform cimport prefetch_far
from seqkern._loops.rows cimport prefetch_row
from seqkern._simd.table cimport Panels, Product
from seqkern._simd.vector cimport (
    LANES,
    PANEL_VECTORS,
    TILE_ROWS,
    fma,
    load,
    real,
    splat,
    store,
    vec,
)

cdef enum:
    TILE_SUMS = TILE_ROWS * PANEL_VECTORS
    PANEL_COLUMNS = PANEL_VECTORS * LANES
    # Depth per pass: that much of a block's rows stays in the second cache beside the panels.
    BAND_DEPTH = 512

# The position of a tile as it moves down one panel, or a few side by side.
cdef struct Cursor:
    const real* weights
    Py_ssize_t depth
    const char* left
    const char* start
    char* out
    const char* upcoming  # the next panel, fetched a share by each tile
    Py_ssize_t upcoming_step


cdef inline void tile(Product p, Cursor* at, int rows, int panels, int vectors) noexcept nogil:
    cdef vec sums[TILE_SUMS]
    cdef vec weight[TILE_SUMS]
    cdef vec x
    cdef real* out
    cdef int width = panels * vectors, i, j
    cdef Py_ssize_t k = 0, end = at.depth * p.left_step, panel_size = at.depth * PANEL_COLUMNS
    cdef const real* weights = at.weights
    for i in range(rows):
        for j in range(width):
            sums[i * width + j] = load(<const real*>(at.start + i * p.start_stride) + j * LANES)
    if p.add_to_out:
        for i in range(rows):
            prefetch_row(at.out + i * p.out_stride, width * LANES * sizeof(real))
    while True:  # a loop that might not run would make GCC spill the sums
        for j in range(width):
            weight[j] = load(weights + j // vectors * panel_size + j % vectors * LANES)
        for i in range(rows):
            x = splat((<const real*>(at.left + i * p.left_stride + k))[0])
            for j in range(width):
                sums[i * width + j] = fma(x, weight[j], sums[i * width + j])
        weights += vectors * LANES
        if rows > 2:
            prefetch_far(at.upcoming)
            at.upcoming += at.upcoming_step
        k += p.left_step
        if k == end:
            break
    for i in range(rows):
        for j in range(width):
            out = <real*>(at.out + i * p.out_stride) + j * LANES
            store(out, load(out) + sums[i * width + j] if p.add_to_out else sums[i * width + j])
    at.left += rows * p.left_stride
    at.start += rows * p.start_stride
    at.out += rows * p.out_stride


cdef inline void tiles(
    Product p, Cursor* at, Py_ssize_t count, int rows, int vectors
) noexcept nogil:
    if rows <= TILE_ROWS and vectors <= PANEL_VECTORS:
        for _ in range(count):
            tile(p, at, rows, 1, vectors)


cdef inline void tiles_of_height(
    Product p, Cursor* at, Py_ssize_t count, Py_ssize_t rows, int vectors
) noexcept nogil:
    if rows == 6:
        tiles(p, at, count, 6, vectors)
    elif rows == 5:
        tiles(p, at, count, 5, vectors)
    elif rows == 4:
        tiles(p, at, count, 4, vectors)
    elif rows == 3:
        tiles(p, at, count, 3, vectors)
    elif rows == 2:
        tiles(p, at, count, 2, vectors)
    else:
        tiles(p, at, count, 1, vectors)


cdef inline void tiles_of_shape(
    Product p, Cursor* at, Py_ssize_t count, Py_ssize_t rows, Py_ssize_t vectors
) noexcept nogil:
    if vectors == 4:
        tiles_of_height(p, at, count, rows, 4)
    elif vectors == 3:
        tiles_of_height(p, at, count, rows, 3)
    elif vectors == 2:
        tiles_of_height(p, at, count, rows, 2)
    else:
        tiles_of_height(p, at, count, rows, 1)


cdef inline void flat_tile(Product p, Cursor* at, Py_ssize_t panels) noexcept nogil:
    """One or two rows have too few sums to hide the FMA's latency, so take panels side by side."""
    if p.rows == 2 and TILE_ROWS >= 4:
        tile(p, at, 2, 2, PANEL_VECTORS)
    elif panels == 3:
        tile(p, at, 1, 3, PANEL_VECTORS)
    else:
        tile(p, at, 1, 2, PANEL_VECTORS)


cdef inline void multiply_band(
    const Panels* matrix, Product p, Py_ssize_t top, Py_ssize_t depth
) noexcept nogil:
    """The part of a product that uses `depth` rows of the matrix from `top` on."""
    cdef Cursor at
    cdef Py_ssize_t group = 3 if p.rows == 1 else 2 if p.rows == 2 and TILE_ROWS >= 4 else 1
    cdef Py_ssize_t whole = (p.stop - p.first) // PANEL_COLUMNS
    cdef Py_ssize_t panel_bytes = matrix.depth * PANEL_COLUMNS * sizeof(real)
    # Rows are shared out evenly, since a short last tile would wait on latency.
    cdef Py_ssize_t count = (p.rows + TILE_ROWS - 1) // TILE_ROWS
    cdef Py_ssize_t height = (p.rows + count - 1) // count
    cdef Py_ssize_t tall = p.rows - count * (height - 1)
    cdef Py_ssize_t low = p.first, high = p.stop, column, panels, columns, part
    at.depth = depth
    at.upcoming_step = min(64, PANEL_COLUMNS * <Py_ssize_t>sizeof(real) // count + 1)
    while low < high:
        panels = min(group, whole)
        columns = panels * PANEL_COLUMNS
        if panels == 0 or p.last_panel_first and high - low > whole * PANEL_COLUMNS:
            panels, columns = 0, high - low - whole * PANEL_COLUMNS
        whole -= panels
        if p.last_panel_first:
            high -= columns
            column = high
        else:
            column = low
            low += columns
        at.weights = <const real*>matrix.data + column * matrix.depth + top * columns
        at.upcoming = <const char*>at.weights + (
            -panel_bytes if p.last_panel_first else panel_bytes
        )
        at.left = p.left + top * p.left_step
        at.start = p.start + column * sizeof(real)
        at.out = p.out + column * sizeof(real)
        if panels > 1:
            flat_tile(p, &at, panels)
        else:
            for part in range(1 + (tall < count)):
                tiles_of_shape(
                    p, &at, count - tall if part else tall, height - part, columns // LANES
                )


cdef inline void multiply(const Panels* matrix, const Product* product) noexcept nogil:
    cdef Product p = product[0]
    cdef Py_ssize_t top = 0, bands = 1, depth
    if p.rows > TILE_ROWS and not p.add_to_out:
        bands = (matrix.depth + BAND_DEPTH - 1) // BAND_DEPTH
    while bands:
        depth = (matrix.depth - top) // bands
        multiply_band(matrix, p, top, depth)
        p.start, p.start_stride = p.out, p.out_stride
        top, bands = top + depth, bands - 1


cdef inline double spin_fma(Py_ssize_t rounds) noexcept nogil:
    """Run nothing but independent fma(), to measure the machine's peak. Returns the FLOP done."""
    cdef vec sums[TILE_SUMS]
    cdef vec decay = splat(1 - 1 / (2.0 + rounds))
    cdef real total[LANES]
    cdef int j
    for j in range(TILE_SUMS):
        sums[j] = splat(j + 2)
    for _ in range(rounds):
        for j in range(TILE_SUMS):
            sums[j] = fma(sums[j], decay, decay)
    for j in range(1, TILE_SUMS):
        sums[0] = sums[0] + sums[j]
    store(total, sums[0])
    return 2.0 * rounds * TILE_SUMS * LANES if total[0] > 0 else 0
