# All that the adapters' compiled modules may use. _adapter_api.py is the same list for Python.

from seqkern._base.arena cimport Arena, allocate, release, reserve
from seqkern._base.host_pool cimport HostPool, IndexTask, use_host_pool
from seqkern._base.status cimport DONE, OUT_OF_MEMORY, Status
from seqkern._bind.cells cimport BoundLayer
from seqkern._bind.dense cimport BoundDense
from seqkern._engine.linear.conv1d cimport Convolution, Windows, run_convolution, window_count
from seqkern._engine.linear.dense cimport DenseLayer, run_groups
from seqkern._engine.rnn.layer cimport Layer
from seqkern._engine.rnn.padded cimport Gap, Padded, run_padded
from seqkern._engine.rnn.walk cimport States
