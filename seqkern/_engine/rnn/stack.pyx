"""Runs a stack of layers, forwards and backwards.

The arguments describe the whole stack: `y` is the last level's, and `saved`, `gradients` and the
states have a part for each layer in turn.
"""

from libc.stdint cimport PTRDIFF_MAX, int64_t

from seqkern._base.arena cimport CACHE_LINE, Arena, allocate, release, reserve, round_up
from seqkern._base.parallel cimport thread_limit
from seqkern._base.signals cimport poll_signals
from seqkern._base.status cimport DONE, OUT_OF_MEMORY
from seqkern._engine.ragged.batch cimport Batch, first_row, is_mapped, ragged_batch, sequence_at
from seqkern._engine.ragged.rows cimport copy_rows
from seqkern._engine.rnn.backward cimport run_backward
from seqkern._engine.rnn.cell cimport PARAMETERS
from seqkern._engine.rnn.forward cimport run_forward
from seqkern._engine.rnn.layer cimport output_bytes
from seqkern._engine.rnn.walk cimport from_layer
from seqkern._simd.cell_table cimport MOST_STATES

# A stack of mixed directions stores rows between its levels, so it takes the batch in groups of
# sequences. In a group, one layer's output is at least this large.
cdef Py_ssize_t GROUP_BYTES = 4 << 20
# A group also has this many sequences for each thread, to keep its lanes full.
cdef Py_ssize_t GROUP_SEQUENCES = 128


cdef Py_ssize_t saved_numbers(const Cell* cell, Py_ssize_t rows) noexcept nogil:
    """Count the numbers that one layer saves for the backward pass.

    That includes room to read a vector past the last row.
    """
    return round_up(rows * cell.layout.saved_width + CACHE_LINE, CACHE_LINE)


cdef inline Py_ssize_t saved_bytes(const Layer* layer, const Batch* batch) noexcept nogil:
    return saved_numbers(&layer.cell, batch.rows) * layer.kernels.itemsize


cdef bint shares_one_walk(const Stack* stack) noexcept nogil:
    """True if each level has one layer and all run the same way, so one pass can take them all."""
    cdef Py_ssize_t i
    for i in range(1, stack.layer_count):
        if stack.layers[i].reverse != stack.layers[0].reverse:
            return False
    return stack.level_count == stack.layer_count


cdef bint allocate_levels(
    const Stack* stack, Py_ssize_t rows, Arena* arena, char** buffers, Py_ssize_t count
) noexcept nogil:
    """Allocate `count` buffers, each for the output of any level but the last. False on failure."""
    cdef Py_ssize_t widest = 0, i
    for i in range(stack.level_count - 1):
        widest = max(widest, stack.level_widths[i] * output_bytes(stack.layers))
    if <double>count * rows * widest > PTRDIFF_MAX // 2:  # rows of no width can be that many
        return False
    arena[0] = Arena(NULL, count * round_up(rows * widest, CACHE_LINE))
    if count and not allocate(arena):
        return False
    for i in range(count):
        buffers[i] = reserve(arena, rows * widest)
    return True


cdef Status run_levels(const Stack* stack, const Forward* whole) noexcept nogil:
    """Run one layer at a time, and store each level's rows for the next."""
    cdef Py_ssize_t size = output_bytes(stack.layers), index = 0, level, side
    cdef Forward run = whole[0]
    cdef Status status = DONE
    cdef Arena arena
    cdef char* buffers[2]
    cdef char* y
    cdef int state
    if not allocate_levels(stack, run.batch.rows, &arena, buffers, min(2, stack.level_count - 1)):
        return OUT_OF_MEMORY
    run.layer_count = 1
    for level in range(stack.level_count):
        y, run.y_stride = whole.y, whole.y_stride
        if level + 1 < stack.level_count:
            y, run.y_stride = buffers[level % 2], stack.level_widths[level] * size
        for side in range(stack.level_widths[level]):
            run.layers, run.y = &stack.layers[index], y + side * size if y else y
            for state in range(MOST_STATES):
                run.initial[state] = from_layer(whole.initial[state], index)
                run.final[state] = from_layer(whole.final[state], index)
            if status == DONE and index and run.interruptible:
                status = poll_signals()
            if status == DONE:
                status = run_forward(&run)
            if run.saved:
                run.saved += saved_bytes(run.layers, &run.batch)
            index += 1
        run.x, run.x_stride = y, run.y_stride
    release(&arena)
    return status


cdef Status run_group(
    const Stack* stack, Forward run, Py_ssize_t first, Py_ssize_t stop
) noexcept nogil:
    """Run some of the sequences as a batch of their own."""
    cdef Py_ssize_t skipped = first_row(&run.batch, first), count = stop - first, longest = 0, i
    cdef Arena arena = Arena(NULL, (count + 1) * sizeof(int64_t))
    if not allocate(&arena):
        return OUT_OF_MEMORY
    cdef int64_t* offsets = <int64_t*>reserve(&arena, 0)
    offsets[0] = 0
    for i in range(count):
        offsets[i + 1] = first_row(&run.batch, first + i + 1) - skipped
        longest = max(longest, offsets[i + 1] - offsets[i])
    run.batch = ragged_batch(offsets, count, longest)
    run.x += skipped * run.x_stride
    if run.y:
        run.y += skipped * run.y_stride
    for i in range(MOST_STATES):
        if run.initial[i].data:
            run.initial[i].data += first * run.initial[i].stride
        if run.final[i].data:
            run.final[i].data += first * run.final[i].stride
    cdef Status status = run_levels(stack, &run)
    release(&arena)
    return status


cdef Status run_stack(const Stack* stack, const Forward* whole) noexcept nogil:
    """Run a stack forwards: in one pass if it can, or else level by level."""
    cdef const Batch* batch = &whole.batch
    if stack.layer_count == 1 or not whole.saved and shares_one_walk(stack):
        return run_forward(whole)
    cdef Py_ssize_t first = 0, stop, least_rows = GROUP_BYTES // output_bytes(stack.layers)
    if whole.saved or stack.level_count == 1 or batch.rows <= least_rows or is_mapped(batch):
        return run_levels(stack, whole)
    cdef Status status = DONE
    while first < batch.sequences and status == DONE:
        stop = max(min(first + GROUP_SEQUENCES * thread_limit(), batch.sequences),
                   1 + sequence_at(batch, first_row(batch, first) + least_rows))
        status = run_group(stack, whole[0], first, stop)
        first = stop
    return status


cdef void rebuild_input(
    const Stack* stack, Backward* run, Py_ssize_t first, int width, char* buffer
) noexcept nogil:
    """Point run.x at the saved outputs of the level below: `width` layers from `first` on.

    Their saved rows end at run.saved. The outputs of two layers are first joined in `buffer`.
    """
    cdef Py_ssize_t size = output_bytes(stack.layers)
    cdef const char* saved = run.saved
    cdef const Layer* layer
    cdef int side
    for side in range(width - 1, -1, -1):
        layer = &stack.layers[first + side]
        saved -= saved_bytes(layer, &run.batch)
        run.x = saved + layer.cell.layout.saved_at[layer.cell.states[0]] * layer.kernels.itemsize
        run.x_stride = layer.cell.layout.saved_width * layer.kernels.itemsize
        if width > 1:
            copy_rows(buffer + side * size, width * size, run.x, run.x_stride, run.batch.rows, size)
    if width > 1:
        run.x, run.x_stride = buffer, width * size


cdef Status run_stack_backward(const Stack* stack, const Backward* whole) noexcept nogil:
    """Run each layer's backward pass, from the last level down to the first."""
    cdef Py_ssize_t size = output_bytes(stack.layers), first = stack.layer_count, level, index
    cdef Backward run = whole[0]
    cdef const char* above = whole.grad_y
    cdef const char* level_saved = whole.saved
    cdef Status status = DONE
    cdef Arena arena
    cdef char* buffers[3]  # a level's input, and two for the gradients between levels
    cdef int width, state
    if not allocate_levels(stack, run.batch.rows, &arena, buffers,
                           min(3, 2 * (stack.level_count - 1))):
        return OUT_OF_MEMORY
    for index in range(stack.layer_count):
        level_saved += saved_bytes(&stack.layers[index], &run.batch)
    for level in range(stack.level_count - 1, -1, -1):
        width = stack.level_widths[level]
        first -= width
        for index in range(first, first + width):
            level_saved -= saved_bytes(&stack.layers[index], &run.batch)
        run.saved, run.grad_y_stride = level_saved, width * size
        run.x, run.x_stride, run.grad_x = whole.x, whole.x_stride, whole.grad_x
        if level and status == DONE:
            rebuild_input(stack, &run, first - stack.level_widths[level - 1],
                          stack.level_widths[level - 1], buffers[0])
            run.grad_x = buffers[2 - level % 2]
        for index in range(first, first + width):
            run.layer, run.add_to_grad_x = &stack.layers[index], index > first
            run.grad_y = above + (index - first) * size if above else above
            run.gradients = whole.gradients + index * PARAMETERS
            for state in range(MOST_STATES):
                run.initial[state] = from_layer(whole.initial[state], index)
                run.grad_final[state] = from_layer(whole.grad_final[state], index)
                run.grad_initial[state] = from_layer(whole.grad_initial[state], index)
            if status == DONE and stack.layer_count > 1:
                status = poll_signals()
            if status == DONE:
                status = run_backward(&run)
            run.saved += saved_bytes(run.layer, &run.batch)
        above = run.grad_x
    release(&arena)
    return status
