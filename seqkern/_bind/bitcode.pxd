from numpy cimport ndarray

from seqkern._bind.paths cimport PathLists
from seqkern._bind.results cimport Shape
from seqkern._engine.ragged.indices cimport Selection
from seqkern._engine.ragged.scatter cimport Scatter
from seqkern._engine.trees.bitcode cimport Classifier, Walk

cdef ndarray check_weight(ndarray weight)
cdef ndarray check_x(ndarray x, Py_ssize_t samples, ndarray weight)
cdef tuple node_tables(PathLists paths, int kind, ndarray weight, ndarray bias)
cdef Classifier classifier_of(int kind, ndarray weight, ndarray bias, ndarray x) noexcept
cdef void walk(Walk job) noexcept
cdef ndarray sample_of_each_entry(PathLists paths)
cdef ndarray sums_at_nodes(const Shape* shape, Scatter job, PathLists paths)
cdef Scatter weight_scatter(Selection nodes, ndarray x, ndarray samples, ndarray factors) noexcept
