from seqkern._base.status cimport Status
from seqkern._engine.crf.chains cimport Problem
from seqkern._simd.table cimport Kernels


cdef Status solve_with_retries(Problem* problem, const Kernels* float64) noexcept nogil
