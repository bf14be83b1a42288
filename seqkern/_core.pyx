"""The one boundary between Python and the loops: check, allocate, release the GIL, call a loop."""

include "_boundary/arrays.pxi"
include "_boundary/targets.pxi"
include "_boundary/ragged.pxi"
include "_boundary/cell.pxi"
include "_boundary/network.pxi"
include "_boundary/paddle_ops.pxi"
