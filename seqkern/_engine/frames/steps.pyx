"""Takes a group of streams through a plan, a step at a time.

Each stream has a memory of its own, and a step does the same in each. A product takes the streams
as more rows, so its weights are read once for the group. No result depends on the group.
"""

from libc.math cimport NAN, isfinite, isnan
from libc.string cimport memcpy, memmove

from seqkern._base.arena cimport round_up
from seqkern._base.platform cimport flush_subnormals, prefetch_far, set_float_mode
from seqkern._engine.linear.dense cimport DenseLayer
from seqkern._engine.linear.matrix cimport Matrix, multiply, plain_product
from seqkern._engine.ragged.rows cimport copy_rows
from seqkern._engine.rnn.cell cimport Stage, state_width
from seqkern._engine.rnn.layer cimport Layer
from seqkern._simd.cell_table cimport CellLayout
from seqkern._simd.plan_table cimport Elementwise, Gather, Group, Run, Transpose
from seqkern._simd.table cimport Product

cdef enum:
    SIZE = 4  # bytes in a number

# One group's run through a plan.
cdef struct Pass:
    const Kernels* kernels
    Group group
    const Port* ports
    const int64_t* frames  # each stream's
    char* workspace
    int state_port
    const Step* step
    # how far the step has come with its prefetches
    Py_ssize_t prefetched_streams
    Py_ssize_t prefetched_places
    Py_ssize_t prefetches_per_call

# The rows of all streams make a grid. A call takes the longer side, and a loop the shorter.
cdef struct Grid:
    Py_ssize_t calls
    Py_ssize_t rows
    bint across  # whether a call's rows are one from each stream

# Where the rows of a grid lie, in bytes.
cdef struct Rows:
    char* data
    Py_ssize_t call_stride
    Py_ssize_t stride


cdef inline Grid grid_of(const Pass* p, Py_ssize_t rows) noexcept nogil:
    """Choose whether a call takes one stream's `rows` rows, or one row from each stream."""
    # Two tiles' worth of one stream's rows run at full speed, and lie closer together.
    if rows >= min(p.group.streams, 2 * p.kernels.tile_rows):
        return Grid(calls=p.group.streams, rows=rows, across=False)
    return Grid(calls=rows, rows=p.group.streams, across=True)


cdef inline Rows rows_at(
    const Pass* p, Grid grid, Py_ssize_t address, Py_ssize_t stride
) noexcept nogil:
    """Locate a grid's rows, given their address and stride in one stream's memory."""
    cdef char* data = <char*>(p.group.memory + address)
    if grid.across:
        return Rows(data=data, call_stride=stride * SIZE, stride=p.group.stride * SIZE)
    return Rows(data=data, call_stride=p.group.stride * SIZE, stride=stride * SIZE)


cdef inline float* row_of(const Pass* p, int port, Py_ssize_t stream) noexcept nogil:
    """Return a stream's row of a port, or its own memory for MEMORY."""
    if port == MEMORY:
        return p.group.memory + stream * p.group.stride
    cdef const Port* array = &p.ports[port]
    cdef int64_t frame = p.frames[stream]
    return array.data + (array.row_of_frame[frame] if array.row_of_frame else frame) * array.stride


cdef inline void prefetch_states(Pass* p, Py_ssize_t count) noexcept nogil:
    """Prefetch up to that many more of the places that the step lists, stream after stream."""
    cdef Py_ssize_t listed = p.step.prefetched_count, stop, i
    cdef const float* state
    while count and listed and p.prefetched_streams < p.group.streams:
        state = row_of(p, p.state_port, p.prefetched_streams)
        stop = min(listed, p.prefetched_places + count)
        for i in range(p.prefetched_places, stop):
            prefetch_far(state + p.step.prefetched[i])
        count -= stop - p.prefetched_places
        p.prefetched_streams += stop == listed
        p.prefetched_places = 0 if stop == listed else stop


cdef inline void prefetch_over(Pass* p, Py_ssize_t calls) noexcept nogil:
    """Spread the step's prefetches over that many products.

    A core can wait for only so many cache lines at once.
    """
    p.prefetches_per_call = 0
    if p.step.prefetched_count:
        p.prefetches_per_call = p.step.prefetched_count * p.group.streams // calls + 1


cdef inline void multiply_rows(
    Pass* p, Grid grid, const Matrix* matrix, const char* bias, Rows left,
    Py_ssize_t depth_stride, Rows out,
) noexcept nogil:
    cdef Product product = plain_product(
        matrix, left.data, left.stride, grid.rows, bias, out.data, out.stride
    )
    product.left_depth_stride, product.workspace = depth_stride * SIZE, p.workspace
    for _ in range(grid.calls):
        prefetch_states(p, p.prefetches_per_call)
        multiply(matrix, &product)
        product.left += left.call_stride
        product.out += out.call_stride


cdef void redo_nan_results(
    float* memory, const Dense* step, const DenseLayer* layer
) noexcept nogil:
    """Sum each NaN result again, without the zero weights.

    Those keep the blocks apart, but zero times an infinity carries a NaN into other blocks.
    """
    cdef const Matrix* matrix = &layer.matrix
    cdef const float* weights
    cdef float* out
    cdef Py_ssize_t row, column, k
    cdef double total
    for row in range(step.rows):
        out = memory + step.out + row * matrix.columns
        for column in range(matrix.width):
            if isnan(out[column]):
                weights = <const float*>matrix.blocks[0].data + column * matrix.depth
                total = (<const float*>layer.bias)[column]
                for k in range(matrix.depth):
                    if weights[k] != 0:
                        total += weights[k] * <double>memory[
                            step.left + row * step.row_stride + k * step.depth_stride
                        ]
                out[column] = <float>total


cdef bint run_dense(Pass* p, const Dense* step, const DenseLayer* layer) noexcept nogil:
    """Run a product for each stream. True if that taints the outcome."""
    cdef Grid grid = grid_of(p, step.rows)
    cdef bint is_tainted = False
    cdef float* memory
    cdef Py_ssize_t stream
    prefetch_over(p, grid.calls)
    multiply_rows(p, grid, &layer.matrix, layer.bias, rows_at(p, grid, step.left, step.row_stride),
                  step.depth_stride, rows_at(p, grid, step.out, layer.matrix.columns))
    if step.has_blocks:
        for stream in range(p.group.streams):
            memory = row_of(p, MEMORY, stream)
            if p.kernels.plans.holds_nan(memory + step.out, step.rows * layer.matrix.columns):
                redo_nan_results(memory, step, layer)
                is_tainted = True
    return is_tainted


cdef inline Rows slot_of(Rows lanes, const Layer* layer, int slot) noexcept nogil:
    lanes.data += layer.cell.layout.lane_at[slot] * SIZE
    return lanes


cdef inline void copy_grid(Grid grid, Rows target, Rows source, Py_ssize_t width) noexcept nogil:
    for _ in range(grid.calls):
        copy_rows(target.data, target.stride, source.data, source.stride, grid.rows, width * SIZE)
        target.data += target.call_stride
        source.data += source.call_stride


cdef void run_recurrence(Pass* p, const Recurrence* step, const Layer* layer) noexcept nogil:
    """Take each stream's sequences through a layer, one time step after another."""
    cdef CellLayout layout = layer.cell.layout
    cdef Py_ssize_t width = round_up(state_width(&layer.cell, 0), p.kernels.vlen), time, call
    cdef Grid grid = grid_of(p, step.sequences)
    cdef Rows inputs = rows_at(p, grid, step.inputs, layout.input_width)
    cdef Rows lanes = rows_at(p, grid, step.lanes, layout.lane_width)
    cdef Rows out = rows_at(p, grid, step.out, width)
    cdef Rows output = slot_of(lanes, layer, layer.cell.states[0])
    cdef Rows target
    cdef const Matrix* matrix
    cdef const Stage* stage
    cdef int index
    layout.input_width, layout.lane_width = inputs.stride // SIZE, lanes.stride // SIZE
    layout.saturates_nan = step.saturates_nan
    prefetch_over(p, grid.calls * step.length)
    mode = flush_subnormals()
    for time in range(step.length):
        for index in range(layer.cell.stage_count):
            stage = &layer.cell.stages[index]
            matrix = &layer.matrices[index]
            target = lanes
            target.data += layout.product_at[stage.target] * SIZE
            if time == 0 and index == 0 and step.begins_at_zero and matrix.finite:
                copy_grid(grid, target, Rows(layer.biases[0], 0, 0), matrix.columns)
            else:
                multiply_rows(p, grid, matrix, layer.biases[index],
                              slot_of(lanes, layer, stage.source), 1, target)
            if stage.kernels.forward:
                for call in range(grid.calls):
                    stage.kernels.forward(&layout, inputs.data + call * inputs.call_stride,
                                          lanes.data + call * lanes.call_stride, grid.rows)
        if step.length > 1:
            copy_grid(grid, out, output, width)
        inputs.data += step.sequences * layer.cell.layout.input_width * SIZE
        out.data += step.sequences * width * SIZE
    set_float_mode(mode)


cdef bint run_copy(const Pass* p, const Copy* step) noexcept nogil:
    """Copy runs for each stream. True if that taints the outcome."""
    cdef const Run* runs = <const Run*>(step + 1)
    cdef const float* source
    cdef float* target
    cdef Py_ssize_t stream, i
    cdef bint is_tainted = False
    for stream in range(p.group.streams):
        source, target = row_of(p, step.source_port, stream), row_of(p, step.target_port, stream)
        if step.source_port == MEMORY or step.target_port == MEMORY:
            is_tainted |= p.kernels.plans.copy_runs(
                target, source, runs, step.runs, step.target_port == MEMORY
            )
            continue
        for i in range(step.runs):
            memmove(target + runs[i].target, source + runs[i].source,
                    runs[i].length * sizeof(float))
    return is_tainted


cdef Py_ssize_t run_lookup(const Pass* p, const Lookup* step, bint* is_tainted) noexcept nogil:
    """Copy the rows of a table. Returns the first stream with an index out of range, or -1.

    A negative index counts from the end. One that is not finite gives NaN, in its own stream.
    """
    cdef const int32_t* addresses = <const int32_t*>(step + 1)
    cdef Py_ssize_t stream, i, k, row
    cdef float* memory
    cdef float* out
    cdef double index
    for stream in range(p.group.streams):
        memory = row_of(p, MEMORY, stream)
        for i in range(step.indices):
            index, out = memory[addresses[i]], memory + step.out + i * step.out_stride
            if -step.rows <= index < step.rows:
                row = <Py_ssize_t>index + (step.rows if index <= -1 else 0)
                memcpy(out, p.group.stored + step.table + row * step.width,
                       step.width * sizeof(float))
            elif isfinite(index):
                return stream
            else:
                is_tainted[0] = True
                for k in range(step.width):
                    out[k] = NAN
    return -1


cdef Py_ssize_t scratch_bytes(const FramePlan* plan, Py_ssize_t streams) noexcept nogil:
    return streams * plan.memory * SIZE + plan.workspace


cdef Outcome run_steps(
    const FramePlan* plan, const Port* ports, const int64_t* frames, Py_ssize_t count,
    char* scratch,
) noexcept nogil:
    """Run that many frames, each of another stream, and at most the plan's largest group."""
    cdef Pass p = Pass(
        kernels=plan.kernels, ports=ports, frames=frames, state_port=plan.state_port, step=NULL,
        prefetched_streams=0, prefetched_places=0, prefetches_per_call=0,
        group=Group(memory=<float*>scratch, stride=plan.memory, streams=count, stored=plan.stored),
        workspace=scratch + count * plan.memory * SIZE,
    )
    cdef Outcome outcome = Outcome(is_tainted=False, failure=-1)
    cdef const Step* step
    cdef Py_ssize_t index, stream
    for index in range(plan.step_count):
        step = p.step = &plan.steps[index]
        p.prefetched_streams = 0
        if step.kind == ELEMENTWISE:
            p.kernels.plans.elementwise(&p.group, <const Elementwise*>step.words)
        elif step.kind == RARE_FUNCTION:
            p.kernels.plans.rare_function(&p.group, <const Elementwise*>step.words)
        elif step.kind == GATHER:
            p.kernels.plans.gather(&p.group, <const Gather*>step.words)
        elif step.kind == TRANSPOSE:
            p.kernels.plans.transpose(&p.group, <const Transpose*>step.words)
        elif step.kind == PRODUCT:
            outcome.is_tainted |= run_dense(
                &p, <const Dense*>step.words, <const DenseLayer*>step.layer
            )
        elif step.kind == RECURRENCE:
            run_recurrence(&p, <const Recurrence*>step.words, <const Layer*>step.layer)
        elif step.kind == COPY:
            outcome.is_tainted |= run_copy(&p, <const Copy*>step.words)
        else:
            stream = run_lookup(&p, <const Lookup*>step.words, &outcome.is_tainted)
            if stream >= 0:
                outcome.failure = frames[stream] * plan.step_count + index
                break
        prefetch_states(&p, count * step.prefetched_count)
    return outcome
