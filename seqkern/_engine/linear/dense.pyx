"""Multiplies rows by one matrix, with a bias and an activation, on as many threads as pay."""

from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset

from seqkern._base.arena cimport (
    CACHE_LINE,
    Arena,
    allocate,
    allocate_lasting,
    release,
    reserve,
    round_up,
)
from seqkern._base.choices cimport DOT_PRODUCTS, PER_DOT_PRODUCT, decide
from seqkern._base.parallel cimport (
    NANOSECONDS_PER_LOOK,
    run_chunks,
    run_interruptible_chunks,
    team_size,
)
from seqkern._base.platform cimport FLUSH_SUBNORMALS, flush_subnormals, set_float_mode
from seqkern._base.status cimport DONE, OUT_OF_MEMORY
from seqkern._engine.linear.matrix cimport (
    TILE,
    column_unit,
    fill_matrix,
    lay_out_matrix,
    multiply,
    plain_product,
    release_matrix,
    weight_bytes,
    workspace_bytes,
)
from seqkern._engine.linear.prefetcher cimport (
    CACHED_BYTES,
    Prefetcher,
    also_prefetch,
    begin_prefetch,
)
from seqkern._engine.ragged.rows cimport copy_rows
from seqkern._simd.cell_table cimport IDENTITY
from seqkern._simd.table cimport Activating, Product

# Rows multiplied at once: they stay in the cache while the panels pass over them.
cdef Py_ssize_t BLOCK_ROWS = 96
# Columns multiplied at once: whole panels on every target, and few enough that a block's results
# are still in the second cache for the activation.
cdef Py_ssize_t BLOCK_COLUMNS = 768

cdef struct Job:
    DenseProduct dense
    Py_ssize_t block_rows
    Py_ssize_t block_columns
    Py_ssize_t blocks_across
    char* scratch
    Py_ssize_t scratch_bytes  # per thread
    Py_ssize_t workspace_bytes


cdef bint dots_win(const Kernels* kernels, Py_ssize_t depth, Py_ssize_t width) noexcept nogil:
    """True if one dot product for each output beats the tile.

    For very few outputs, the tile costs `depth` multiply-adds a row. Each dot product costs `depth
    / vlen`, plus PER_DOT_PRODUCT to sum its vector.
    """
    return depth >= kernels.vlen > width and decide(
        DOT_PRODUCTS, width * (depth // kernels.vlen + PER_DOT_PRODUCT) < depth
    )


cdef void lay_out_dense(
    DenseLayer* layer, const Kernels* kernels, Py_ssize_t inputs, Py_ssize_t outputs,
    Precision precision,
) noexcept nogil:
    cdef Py_ssize_t size = kernels.itemsize
    lay_out_matrix(&layer.matrix, &layer.memory, kernels, inputs, outputs, 1, False, precision)
    layer.bias = reserve(&layer.memory, layer.matrix.columns * size)
    layer.dots = Panels(data=NULL, depth=inputs, columns=outputs, scales=NULL, offsets=NULL)
    if dots_win(kernels, inputs, outputs):
        layer.dots.data = reserve(&layer.memory, outputs * round_up(inputs, kernels.vlen) * size)


cdef bint prepare_dense(
    DenseLayer* layer, const Kernels* kernels, Strided weight, Py_ssize_t inputs,
    Py_ssize_t outputs, const char* bias, Precision precision,
) noexcept nogil:
    """Prepare a layer's weights and bias, with no activation yet. False if out of memory.

    The weight must outlive the layer, and the caller must call release_dense() either way.
    """
    cdef Py_ssize_t size = kernels.itemsize, column
    layer.memory, layer.activation = Arena(NULL, 0), IDENTITY
    lay_out_dense(layer, kernels, inputs, outputs, precision)
    if not allocate_lasting(&layer.memory):
        return False
    lay_out_dense(layer, kernels, inputs, outputs, precision)
    if not fill_matrix(&layer.matrix, &weight, True):
        return False
    memset(layer.bias, 0, layer.matrix.columns * size)
    if bias:
        memcpy(layer.bias, bias, outputs * size)
    if not layer.matrix.finite:
        layer.dots.data = NULL
    if not layer.dots.data:
        return True
    for column in range(outputs):
        copy_rows(layer.dots.data + column * round_up(inputs, kernels.vlen) * size, size,
                  weight.data + column * weight.column_stride, weight.depth_stride, inputs, size)
    return True


cdef void release_dense(DenseLayer* layer) noexcept nogil:
    if layer.memory.allocation:
        release_matrix(&layer.matrix)
        release(&layer.memory)


cdef double dense_nanoseconds(const Matrix* matrix, Py_ssize_t rows) noexcept nogil:
    """Estimate a product's time on one thread.

    A row gets through about 200 bytes of weights a nanosecond. The first row takes four times as
    long, since it waits for the weights.
    """
    return (rows + 3) * (weight_bytes(matrix) / 200.0 + matrix.columns / 8.0)


cdef void finish_block(const Kernels* kernels, Activating a) noexcept nogil:
    """Apply the activation to a block's results, and leave them in the target."""
    cdef Py_ssize_t size = a.width * kernels.itemsize
    if a.source != a.target and (a.activation == IDENTITY or a.width < kernels.vlen):
        copy_rows(a.target, a.target_stride, a.source, a.source_stride, a.rows, size)
        a.source, a.source_stride = a.target, a.target_stride
    if a.source_stride == a.target_stride == size:  # one long row fills its vectors
        a.rows, a.width = 1, a.rows * a.width
    if a.activation != IDENTITY:
        kernels.activate_rows(&a)


cdef inline void prefetch_next_rows(
    Prefetcher* prefetcher, const DenseProduct* d, Py_ssize_t row, Py_ssize_t width,
    Py_ssize_t skipped,
) noexcept nogil:
    """Set up the prefetch of the inputs and results of the block below the one at `row`.

    That block is `width` columns wide, and begins `skipped` bytes into each row of results.
    """
    cdef const Kernels* kernels = d.matrix.kernels
    cdef Py_ssize_t panels = 1 + (width - 1) // kernels.panel_columns
    row = min(row + BLOCK_ROWS, d.rows)
    begin_prefetch(prefetcher, NULL, min(BLOCK_ROWS, d.rows - row),
                   panels * BLOCK_ROWS // kernels.tile_rows)
    if skipped == 0:
        also_prefetch(prefetcher, d.x + row * d.x_stride, d.x_stride, d.x_stride)
    also_prefetch(prefetcher, d.out + row * d.out_stride + skipped, d.out_stride,
                  width * kernels.itemsize)


cdef void multiply_blocks(void* task, Py_ssize_t first, Py_ssize_t stop, int thread) noexcept nogil:
    """Multiply and activate blocks [first, stop), which are numbered across and then down."""
    cdef const Job* job = <const Job*>task
    cdef const DenseProduct* d = &job.dense
    cdef const Kernels* kernels = d.matrix.kernels
    cdef char* scratch = job.scratch + thread * job.scratch_bytes
    cdef Py_ssize_t size = kernels.itemsize, block, row, skipped
    cdef Product p
    cdef Activating finish
    cdef Prefetcher prefetcher
    for block in range(first, stop):
        row = block // job.blocks_across * job.block_rows
        p = plain_product(d.matrix, d.x + row * d.x_stride, d.x_stride,
                          min(job.block_rows, d.rows - row), d.bias, d.out + row * d.out_stride,
                          d.out_stride)
        p.first, p.workspace = block % job.blocks_across * job.block_columns, scratch
        p.stop, skipped = min(p.stop, p.first + job.block_columns), p.first * size
        finish = Activating(
            activation=d.activation, source=p.out + skipped, source_stride=d.out_stride,
            target=p.out + skipped, target_stride=d.out_stride, rows=p.rows,
            width=min(p.stop, d.out_width) - p.first,
        )
        if d.dots:
            p.stop = finish.width
            kernels.multiply_by_dots(d.dots, &p)
        else:
            if p.stop > d.out_width:  # a product writes whole vectors, for which `out` has no room
                finish.source = scratch + job.workspace_bytes
                finish.source_stride = p.stop * size - skipped
                p.out, p.out_stride = <char*>finish.source - skipped, finish.source_stride
            if d.rows * (d.x_stride + d.out_stride) > CACHED_BYTES:
                prefetch_next_rows(&prefetcher, d, row, finish.width, skipped)
                p.prefetch = &prefetcher.prefetch
            multiply(d.matrix, &p)
        finish_block(kernels, finish)


cdef Status run_dense(const DenseProduct* dense) noexcept nogil:
    """Run a dense product, cut into blocks of rows and columns that threads share."""
    cdef const Matrix* matrix = dense.matrix
    cdef Py_ssize_t down = (dense.rows + BLOCK_ROWS - 1) // BLOCK_ROWS, unit = column_unit(matrix)
    cdef Py_ssize_t rows = min(BLOCK_ROWS, dense.rows), tile_rows = matrix.kernels.tile_rows
    cdef Py_ssize_t tiles_down = (dense.rows + tile_rows - 1) // tile_rows
    cdef double nanoseconds = dense_nanoseconds(matrix, dense.rows)
    cdef int threads = team_size(nanoseconds, tiles_down * (1 + matrix.columns // unit))
    cdef Arena arena = Arena(NULL, 0)
    cdef Status status = DONE
    cdef uint64_t mode
    cdef Job job
    if down == 0 or matrix.columns == 0:
        return DONE
    job.dense, job.block_rows, job.block_columns = dense[0], BLOCK_ROWS, BLOCK_COLUMNS
    if threads > 1 and down < 4 * threads:  # too few blocks of rows to share out evenly
        # Cut whichever has more pieces, the rows or the columns. But BLAS's bits depend on a
        # block's rows, so with BLAS cut only the columns.
        if matrix.backend == TILE and tiles_down > matrix.columns // unit:
            job.block_rows = tile_rows * (1 + (tiles_down - 1) // round_up(down, threads))
            down = (dense.rows + job.block_rows - 1) // job.block_rows
            rows = min(job.block_rows, dense.rows)
        else:
            job.block_columns = min(
                BLOCK_COLUMNS, round_up(1 + (matrix.columns - 1) // threads, unit)
            )
    job.blocks_across = (matrix.columns + job.block_columns - 1) // job.block_columns
    job.workspace_bytes = job.scratch_bytes = workspace_bytes(matrix, rows)
    if dense.out_width < matrix.columns and not dense.dots:
        job.scratch_bytes += round_up(
            rows * min(job.block_columns, matrix.columns) * matrix.kernels.itemsize, CACHE_LINE
        )
    reserve(&arena, threads * job.scratch_bytes)
    if arena.position and not allocate(&arena):
        return OUT_OF_MEMORY
    job.scratch = reserve(&arena, 0)
    cdef Py_ssize_t blocks = down * job.blocks_across
    # Subnormal numbers count as zero, as they do in a recurrent layer. An embedding table, which is
    # made here, must have the same bits as that layer's own product.
    if dense.interruptible and nanoseconds > <double>NANOSECONDS_PER_LOOK:
        status = run_interruptible_chunks(
            multiply_blocks, &job, blocks, nanoseconds / blocks, threads, FLUSH_SUBNORMALS
        )
    else:
        mode = flush_subnormals()
        run_chunks(multiply_blocks, &job, blocks, 1 + blocks // (8 * threads), threads)
        set_float_mode(mode)
    release(&arena)
    return status


cdef Status run_groups(
    const DenseLayer** layers, Py_ssize_t count, const char* x, Py_ssize_t rows, char* out
) noexcept nogil:
    """Run layers of one shape side by side, each on its part of every row. It takes no GIL."""
    cdef DenseProduct product
    cdef Status status = DONE
    cdef Py_ssize_t i
    for i in range(count):
        product = dense_product(layers[i], x, rows, out, False)
        x, out = x + product.x_stride, out + product.out_stride
        product.x_stride, product.out_stride = count * product.x_stride, count * product.out_stride
        if status == DONE:
            status = run_dense(&product)
    return status
