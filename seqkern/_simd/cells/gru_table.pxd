# What the GRU's descriptor and its kernels agree on.

from seqkern._simd.cell_table cimport StageKernels

cdef enum GruSlot:
    RESET
    UPDATE
    MIXED  # what the reset gate acts on: Un h + cn if reset_after, else its result r * h
    CANDIDATE
    STATE
    GRU_SLOTS

cdef enum GruFlag:
    RESET_AFTER = 1
    UPDATE_KEEPS_STATE = 2

cdef enum:
    CANDIDATE_GATE = 2  # after the gates RESET and UPDATE
    MIXED_SUM = 3  # the unit sums are those of the three gates, then that of cn if reset_after

cdef struct GruKernels:
    StageKernels whole_step  # if reset_after
    StageKernels gates  # otherwise these two
    StageKernels candidate
