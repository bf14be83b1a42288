# What both forward drivers share: the arrays of a pass, and its loop over blocks and layers.

from seqkern._engine.linear.prefetcher cimport also_prefetch, begin_prefetch
from seqkern._engine.ragged.batch cimport Batch, is_mapped
from seqkern._engine.rnn.layer cimport FEATURES, TOKENS, Layer, output_bytes, tiles_for
from seqkern._engine.rnn.schedule cimport Plan, plan_block
from seqkern._engine.rnn.sharing cimport Share, ShareTask
from seqkern._engine.rnn.walk cimport States
from seqkern._simd.cell_table cimport MOST_STATES

# Layers of one direction, each feeding the next, and the arrays of one pass through them.
cdef struct Forward:
    const Layer* layers
    Py_ssize_t layer_count
    Batch batch
    const char* x  # what the first layer is fed
    Py_ssize_t x_stride  # for tokens, the size of an id
    States initial[MOST_STATES]
    States final[MOST_STATES]  # out; may be `initial` itself
    char* y  # out, or NULL
    Py_ssize_t y_stride
    char* saved  # out, or NULL: the last layer's saved rows
    bint interruptible  # if not, the pass never takes the GIL


cdef inline void prefetch_for_block(Share* share, const Forward* run) noexcept nogil:
    """Set up the prefetch of the rows that this block will write, and the next will likely read."""
    cdef const Layer* last = &run.layers[run.layer_count - 1]
    cdef const Plan* plan = &share.plan
    cdef Py_ssize_t saved_bytes = last.cell.layout.saved_width * last.kernels.itemsize
    cdef Py_ssize_t ahead = -plan.step_count if last.reverse else plan.step_count
    cdef int products = 2 if run.layers.feed == FEATURES else 1
    if not share.prefetch:
        return
    begin_prefetch(&share.prefetcher, plan.rows, plan.visits,
                   products * tiles_for(last, plan.visits))
    if run.layers.feed != TOKENS and not is_mapped(&run.batch):
        also_prefetch(&share.prefetcher, <const char*>(<size_t>run.x + ahead * run.x_stride),
                      run.x_stride, run.x_stride)
    also_prefetch(&share.prefetcher, run.y, run.y_stride, output_bytes(last))
    also_prefetch(&share.prefetcher, run.saved, saved_bytes, saved_bytes)


cdef inline bint take_blocks(Share* share, const Forward* run, ShareTask run_layer) noexcept nogil:
    """Take each block through all the layers. False if it must pause; it then resumes there."""
    while share.step or plan_block(&share.plan):
        if share.step == 0:
            prefetch_for_block(share, run)
        while share.layer_index < run.layer_count:
            if not run_layer(share):
                return False
            share.layer_index += 1
        share.layer_index = 0
    return True
