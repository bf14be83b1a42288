# Describes the LSTM to the engine: its slots, its states and its stages.

from seqkern._engine.rnn.cell cimport (
    WEIGHT_HH,
    WEIGHT_HR,
    Cell,
    Stage,
    after_input_gradients,
    begin_cell,
    place_slots,
)
from seqkern._simd.cells.lstm_table cimport (
    CELL_STATE,
    GATED,
    INPUT_GATE,
    LSTM_GATES,
    PEEPHOLES,
    PROJECTED,
    PROJECTS,
)
from seqkern._simd.table cimport Kernels


cdef inline void describe_lstm(
    Cell* cell, const Kernels* kernels, Py_ssize_t hidden, Py_ssize_t projection, bint peepholes
) noexcept nogil:
    """Describe an LSTM in `cell`. `projection` is the width of a projected h, or 0 for none."""
    cdef int output = PROJECTED if projection else GATED
    begin_cell(cell, kernels, hidden, LSTM_GATES, output + 1)
    cell.state_count, cell.states[0], cell.states[1] = 2, output, CELL_STATE
    cell.stage_count = 2 if projection else 1
    cell.stages[0] = Stage(
        weight=WEIGHT_HH, first_block=0, blocks=LSTM_GATES, source=output, target=INPUT_GATE,
        kernel_reads_source=False, kernels=kernels.lstm.gates,
    )
    if projection:
        cell.layout.flags, cell.widths[output] = PROJECTS, projection
        cell.stages[1] = Stage(
            weight=WEIGHT_HR, first_block=0, blocks=1, source=GATED, target=PROJECTED,
            kernel_reads_source=False, kernels=kernels.lstm.projection,
        )
        cell.layout.gradient_at[1] = after_input_gradients(cell, kernels)
    cell.unit_weight_rows = PEEPHOLES if peepholes else 0
    cell.unit_sums += cell.unit_weight_rows
    place_slots(cell, kernels)
