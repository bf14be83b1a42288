# Fills the table that tree_table.pxd declares.

from seqkern._simd cimport row_math, softplus, tree_pass
from seqkern._simd.tree_table cimport TreeKernels


cdef inline void list_kernels(TreeKernels* kernels) noexcept nogil:
    kernels.dot_rows = row_math.dot_rows
    kernels.combine_rows = row_math.combine_rows
    kernels.softplus = softplus.softplus
    kernels.run_phase = tree_pass.run_phase
