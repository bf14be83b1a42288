# Fills the table that row_table.pxd declares.

from seqkern._simd cimport ranges, row_math
from seqkern._simd.row_table cimport RowKernels


cdef inline void list_kernels(RowKernels* kernels) noexcept nogil:
    kernels.add_to_row = row_math.add_to_row
    kernels.add_rows = row_math.add_rows
    kernels.maybe_outside = ranges.maybe_outside
