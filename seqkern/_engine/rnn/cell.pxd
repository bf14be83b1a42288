# Describes a cell as data: its slots, which of them are states, and the stages of one step.

from libc.math cimport INFINITY
from libc.string cimport memset

from seqkern._base.arena cimport round_up
from seqkern._simd.cell_table cimport (
    MOST_GATES,
    MOST_SLOTS,
    MOST_STAGES,
    MOST_STATES,
    SIGMOID,
    TANH,
    CellLayout,
    StageKernels,
)
from seqkern._simd.table cimport Kernels

# A layer's arrays, in the order of the public constructors.
cdef enum Parameter:
    WEIGHT_IH
    WEIGHT_HH
    BIAS_IH
    BIAS_HH
    WEIGHT_HR  # a matrix with no bias, for a second stage
    UNIT_WEIGHTS  # rows of weights that act on one unit each, which the kernels apply
    PARAMETERS

# A product from one slot into some neighbouring slots, and then an elementwise kernel.
cdef struct Stage:
    Parameter weight
    int first_block  # the weight's rows are blocks, one for each slot that a product fills
    int blocks
    int source  # the slot that the product reads
    int target  # the first slot that it fills
    bint kernel_reads_source  # so that the backward product adds to the kernel's gradient
    StageKernels kernels

cdef struct Cell:
    CellLayout layout
    int gates
    int slots
    Py_ssize_t widths[MOST_SLOTS]
    int state_count
    int states[MOST_STATES]  # their slots; the first is the output and the first stage's source
    int stage_count
    Stage stages[MOST_STAGES]
    int unit_weight_rows
    # Unit sums are rows of one number per unit, which the backward kernels add up. They begin with
    # the gradient of bias_ih, and end with that of any unit weights.
    int unit_sums
    int bias_hh_sums[MOST_GATES]  # for each gate, the unit sum that is its gradient of bias_hh


cdef inline void begin_cell(
    Cell* cell, const Kernels* kernels, Py_ssize_t hidden, int gates, int slots
) noexcept nogil:
    """Set what most cells have: gates in order, slots of one width, and the usual activations."""
    cdef int i
    memset(cell, 0, sizeof(Cell))
    cell.layout.gate_activation, cell.layout.activation, cell.layout.clip = SIGMOID, TANH, INFINITY
    cell.layout.hidden, cell.layout.padded = hidden, round_up(hidden, kernels.vlen)
    cell.layout.input_width = round_up(gates * hidden, kernels.vlen)
    cell.gates, cell.slots, cell.unit_sums = gates, slots, gates
    for i in range(gates):
        cell.layout.gate_at[i], cell.bias_hh_sums[i] = i * hidden, i
    for i in range(slots):
        cell.widths[i] = hidden


cdef inline Py_ssize_t after_input_gradients(
    const Cell* cell, const Kernels* kernels
) noexcept nogil:
    """Return the first place in a gradient row that is safely past the gradients of W x + b.

    Kernels write whole vectors, so they may write beyond the end of those gradients.
    """
    return cell.gates * cell.layout.padded + kernels.vlen


cdef inline void place_slots(Cell* cell, const Kernels* kernels) noexcept nogil:
    """Lay out a lane and a saved row."""
    cdef CellLayout* layout = &cell.layout
    cdef int slot
    layout.lane_width = layout.saved_width = 0
    for slot in range(cell.slots):
        layout.lane_at[slot], layout.saved_at[slot] = layout.lane_width, layout.saved_width
        layout.product_at[slot] = layout.lane_width
        layout.lane_width += round_up(cell.widths[slot], kernels.vlen)
        layout.saved_width += cell.widths[slot]
        layout.span = max(layout.span, round_up(cell.widths[slot], kernels.vlen))


cdef inline void join_first_product(Cell* cell, const Kernels* kernels) noexcept nogil:
    """Have the first stage's product leave its gates side by side, before the slots."""
    cdef const Stage* stage = &cell.stages[0]
    cdef Py_ssize_t width = cell.widths[stage.target]
    cdef Py_ssize_t room = round_up(stage.blocks * width, kernels.vlen)
    cdef int i
    cell.layout.lane_width += room
    for i in range(cell.slots):
        cell.layout.lane_at[i] += room
        cell.layout.product_at[i] += room
    for i in range(stage.blocks):
        cell.layout.product_at[stage.target + i] = i * width


cdef inline Py_ssize_t state_width(const Cell* cell, int state) noexcept nogil:
    return cell.widths[cell.states[state]]


cdef inline Py_ssize_t stage_outputs(const Cell* cell, const Stage* stage) noexcept nogil:
    return stage.blocks * cell.widths[stage.target]
