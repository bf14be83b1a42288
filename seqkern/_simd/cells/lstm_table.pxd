# What the LSTM's descriptor and its kernels agree on.

from seqkern._simd.cell_table cimport StageKernels

cdef enum LstmSlot:
    INPUT_GATE
    FORGET_GATE
    NEW_CONTENT  # the candidate
    OUTPUT_GATE
    CELL_STATE
    GATED  # o * g(c), which is h unless there is a projection
    PROJECTED

cdef enum LstmFlag:
    PROJECTS = 1

cdef enum:
    LSTM_GATES = 4
    PEEPHOLES = 3  # input, forget, output; their unit sums follow the gates'

cdef struct LstmKernels:
    StageKernels gates
    StageKernels projection
