# Describes the GRU to the engine: its slots, its state and its stages.

from seqkern._engine.rnn.cell cimport (
    WEIGHT_HH,
    Cell,
    Stage,
    after_input_gradients,
    begin_cell,
    place_slots,
)
from seqkern._simd.cells.gru_table cimport (
    CANDIDATE,
    CANDIDATE_GATE,
    GRU_SLOTS,
    MIXED,
    MIXED_SUM,
    RESET,
    RESET_AFTER,
    STATE,
    UPDATE_KEEPS_STATE,
)
from seqkern._simd.table cimport Kernels


cdef inline void describe_gru(
    Cell* cell, const Kernels* kernels, Py_ssize_t hidden, bint reset_after, bint update_keeps_state
) noexcept nogil:
    """Describe a GRU in `cell`.

    With `reset_after`, one product serves all three gates. Otherwise the candidate's product needs
    the reset gate's result, and so is a second stage.
    """
    begin_cell(cell, kernels, hidden, 3, GRU_SLOTS)
    cell.layout.flags = RESET_AFTER * reset_after | UPDATE_KEEPS_STATE * update_keeps_state
    cell.state_count, cell.states[0] = 1, STATE
    cell.stage_count = 1 if reset_after else 2
    cell.stages[0] = Stage(
        weight=WEIGHT_HH, first_block=0, blocks=2, source=STATE, target=RESET,
        kernel_reads_source=True, kernels=kernels.gru.gates,
    )
    if reset_after:
        cell.stages[0].blocks, cell.stages[0].kernels = 3, kernels.gru.whole_step
        # The reset gate multiplies Un h + cn, so that has a gradient of its own.
        cell.layout.gradient_at[0] = after_input_gradients(cell, kernels)
        cell.bias_hh_sums[<int>CANDIDATE_GATE], cell.unit_sums = MIXED_SUM, MIXED_SUM + 1
    else:
        cell.stages[1] = Stage(
            weight=WEIGHT_HH, first_block=CANDIDATE_GATE, blocks=1, source=MIXED, target=CANDIDATE,
            kernel_reads_source=False, kernels=kernels.gru.candidate,
        )
        cell.layout.gradient_at[1] = CANDIDATE_GATE * hidden
    place_slots(cell, kernels)
