"""How threads share a GRU's work, forwards or backwards.

Usually each takes whole sequences. When there are too few to share out, the threads form a crew:
all follow the same plan, and each computes some columns of every product.
"""

from seqkern._loops.gru_layer cimport weight_size
from seqkern._loops.matmul cimport multiply
from seqkern._loops.memory cimport reserve
from seqkern._loops.rows cimport copy_rows
from seqkern._loops.schedule cimport begin_plan, lanes_per_thread, lay_out_queue, plan_block
from seqkern._loops.threads cimport keep_going, keep_going_together, meet, team_size

# A crew member's least share of the recurrent weights: it must take longer than a meeting.
cdef Py_ssize_t CREW_SHARE_BYTES = 96 * 1024
# With more members, the exchange of results outweighs the smaller shares.
cdef Py_ssize_t LARGEST_CREW = 8
# With this many lanes each, threads run near the peak on their own.
cdef Py_ssize_t LANES_TO_WORK_ALONE = 3


cdef void choose_staff(
    Staff* staff, const Layer* layer, const Batch* batch, double row_nanoseconds,
    Py_ssize_t block_rows, Py_ssize_t least_rows,
) noexcept nogil:
    """A thread that works alone must get `least_rows`."""
    cdef Py_ssize_t full_lanes = batch.rows // max(1, batch.longest)
    cdef int available = team_size(batch.rows * row_nanoseconds, batch.rows + LARGEST_CREW)
    cdef Py_ssize_t shares = min(batch.sequences, full_lanes + 1, batch.rows // least_rows)
    cdef Py_ssize_t weights = 3 * layer.rule.hidden * layer.rule.padded
    cdef int alone = max(1, min(available, shares))
    cdef int crew = min(weights * weight_size(layer) // CREW_SHARE_BYTES, LARGEST_CREW, available)
    staff.crew = crew > alone or crew == alone > 1 and full_lanes < LANES_TO_WORK_ALONE * alone
    staff.threads = crew if staff.crew else alone
    staff.lanes = lanes_per_thread(batch, 1 if staff.crew else alone, layer.kernels.tile_rows)
    staff.capacity = max(staff.lanes, min(block_rows, batch.rows))
    staff.row_nanoseconds = row_nanoseconds


cdef void lay_out_staff(
    Staff* staff, Arena* arena, const Layer* layer, const Batch* batch, Py_ssize_t scratch_bytes
) noexcept nogil:
    cdef Py_ssize_t widest_row = 3 * layer.rule.padded * layer.kernels.itemsize
    cdef int i
    staff.scratch_bytes = scratch_bytes
    staff.scratch = reserve(arena, staff.threads * scratch_bytes)
    for i in range(2 * staff.crew):
        staff.exchange[i] = reserve(arena, staff.capacity * widest_row)
    lay_out_queue(&staff.queue, arena, batch)


cdef Arena scratch_of(const Staff* staff, int member) noexcept nogil:
    return Arena(NULL, <size_t>(staff.scratch + member * staff.scratch_bytes))


cdef void join(Hand* hand, Staff* staff, Member* me, int share, int shares) noexcept nogil:
    """Start a hand whose plan is laid out, on one share of the sequences unless in a crew."""
    hand.staff, hand.me, hand.odd_step = staff, me, False
    hand.writes = me.index == 0 or not staff.crew
    if staff.crew:
        begin_plan(&hand.plan, &staff.queue, 0, 1)
    else:
        begin_plan(&hand.plan, &staff.queue, share, shares)


cdef bint next_block(Hand* hand) noexcept nogil:
    """Plan the next block. False when the work is done or interrupted."""
    if not plan_block(&hand.plan):
        return False
    cdef double nanoseconds = hand.plan.visits * hand.staff.row_nanoseconds
    if not hand.staff.crew:
        return keep_going(hand.me, nanoseconds)
    return keep_going_together(hand.me, nanoseconds)


cdef void multiply_together(Hand* hand, const Matrix* matrix, Product p) noexcept nogil:
    """A product whose whole result this hand needs. It sets the columns and their order."""
    cdef Py_ssize_t columns = matrix.panels.columns, panel = matrix.kernels.panel_columns, panels
    cdef Product share
    # Turning round at each step begins with the weights that are still in the cache.
    p.first, p.stop, p.last_panel_first = 0, columns, hand.odd_step
    if not hand.staff.crew:
        multiply(matrix, &p)
        return
    share, panels = p, (columns + panel - 1) // panel
    share.first = panels * hand.me.index // hand.me.count * panel
    share.stop = min(columns, panels * (hand.me.index + 1) // hand.me.count * panel)
    share.out = hand.staff.exchange[hand.me.meetings % 2]
    share.out_stride = columns * matrix.kernels.itemsize
    multiply(matrix, &share)
    meet(hand.me)
    copy_rows(p.out, p.out_stride, share.out, share.out_stride, p.rows, share.out_stride)
