from numpy cimport ndarray

from seqkern._engine.ragged.batch cimport Batch


cdef ndarray join_pieces(const char** starts, Batch pieces, ndarray like, int row_axis)
