# The body of every kernel module. setup.py compiles it once per target and float type.

from cpython.pycapsule cimport PyCapsule_New

from seqkern._simd cimport (
    crf,
    dense,
    dots,
    optim,
    packing,
    plan_elementwise,
    plan_moves,
    pool,
    quantize,
    row_kernels,
    tile,
    transposing,
    tree_kernels,
)
from seqkern._simd.cells cimport gru, lstm
from seqkern._simd.integers cimport HAS_INT8, HAS_INT16, ZERO_POINT
from seqkern._simd.table cimport FULL, INT8, INT16, Kernels
from seqkern._simd.vector cimport TILE_ROWS, VLEN, real

cdef Kernels kernels
kernels.itemsize = sizeof(real)
kernels.vlen = VLEN
kernels.tile_rows = TILE_ROWS
kernels.panel_columns = tile.PANEL_COLUMNS
kernels.zero_point = ZERO_POINT
kernels.served[<int>FULL] = FULL
kernels.served[<int>INT16] = INT16 if HAS_INT16 else FULL
kernels.served[<int>INT8] = INT8 if HAS_INT8 else kernels.served[<int>INT16]
kernels.pack = packing.pack
kernels.rows_to_columns = transposing.rows_to_columns
kernels.columns_to_rows = transposing.columns_to_rows
kernels.quantize = quantize.quantize
kernels.multiply[<int>FULL] = tile.multiply
kernels.multiply[<int>INT16] = tile.multiply_int16
kernels.multiply[<int>INT8] = tile.multiply_int8
kernels.multiply_by_dots = dots.multiply_by_dots
kernels.activate_rows = dense.activate_rows
kernels.activation_gradient = dense.activation_gradient
gru.list_kernels(&kernels.gru)
lstm.list_kernels(&kernels.lstm)
row_kernels.list_kernels(&kernels.rows)
pool.list_kernels(&kernels.pooling)
crf.list_kernels(&kernels.crf)
optim.list_kernels(&kernels.optim)
tree_kernels.list_kernels(&kernels.trees)
kernels.plans.elementwise = plan_elementwise.elementwise
kernels.plans.rare_function = plan_elementwise.rare_function
kernels.plans.gather = plan_moves.gather
kernels.plans.transpose = plan_moves.transpose
kernels.plans.holds_nan = plan_moves.holds_nan
kernels.plans.copy_runs = plan_moves.copy_runs

table = PyCapsule_New(&kernels, "seqkern.Kernels", NULL)
