# The body of every kernel module. setup.py compiles it once per target and float type.

from cpython.pycapsule cimport PyCapsule_New

from seqkern._simd cimport (
    descent,
    gate_gradients,
    gates,
    packing,
    quantize,
    ranges,
    row_math,
    softplus,
    tile,
)
from seqkern._simd.integers cimport ZERO_POINT
from seqkern._simd.table cimport FULL, INT8, INT16, Kernels
from seqkern._simd.vector cimport LANES, TILE_ROWS, real

cdef Kernels kernels
kernels.itemsize = sizeof(real)
kernels.lanes = LANES
kernels.tile_rows = TILE_ROWS
kernels.panel_columns = tile.PANEL_COLUMNS
kernels.zero_point = ZERO_POINT
kernels.pack = packing.pack
kernels.quantize = quantize.quantize
kernels.multiply[<int>FULL] = tile.multiply
kernels.multiply[<int>INT16] = tile.multiply_int16
kernels.multiply[<int>INT8] = tile.multiply_int8
kernels.spin_fma = tile.spin_fma
kernels.open_gates = gates.open_gates
kernels.update_state = gates.update_state
kernels.step_back = gate_gradients.step_back
kernels.add_to_row = row_math.add_to_row
kernels.dot_rows = row_math.dot_rows
kernels.combine_rows = row_math.combine_rows
kernels.add_rows = row_math.add_rows
kernels.softplus = softplus.softplus
kernels.maybe_outside = ranges.maybe_outside
kernels.descend = descent.descend

table = PyCapsule_New(&kernels, "seqkern.Kernels", NULL)
