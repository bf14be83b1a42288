"""Binds Paddle's bit-code kernels, which walk along paths as the softmax's loss does.

An *entry* is one (node, bit) pair of the paths, which lie end to end.
"""

import numpy as np

cimport numpy as cnp
from libc.stdint cimport INT64_MAX
from numpy cimport NPY_INT64, PyArray_BYTES, ndarray

from seqkern._base.status cimport Status
from seqkern._bind.arguments cimport (
    arithmetic_type,
    as_array,
    as_column,
    as_type,
    checked_copy,
    data_of,
    entry,
    int64_data,
    is_blank,
    is_ready,
    kernels_for,
    read_integers,
    read_number,
    release_gil_for,
    shape_of,
    take_gil,
)
from seqkern._bind.indexing cimport plain_scatter, scatter_into, scatter_into_zeros, select_rows
from seqkern._bind.paths cimport PathLists
from seqkern._bind.results cimport (
    INT64,
    Shape,
    as_real_target,
    bytes_from,
    new_vector,
    raise_for,
    read_apart,
    read_as_target,
)
from seqkern._engine.ragged cimport layout
from seqkern._engine.ragged.batch cimport ragged_batch
from seqkern._engine.ragged.indices cimport Selection
from seqkern._engine.ragged.layout cimport Rearrangement
from seqkern._engine.ragged.scatter cimport Scatter
from seqkern._engine.trees cimport bitcode
from seqkern._engine.trees.bitcode cimport Classifier, Operation, Walk, walk_nanoseconds, walk_paths
from seqkern._engine.trees.node_sums cimport RUN, add_in_runs, list_owners
from seqkern._simd.tree_table cimport Table

cnp.import_array()


cdef ndarray check_tmat(ndarray tmat, PathLists paths):
    if is_blank(tmat):
        tmat = tmat.reshape(0, paths.width)
    if tmat.ndim != 2 or tmat.shape[0] != paths.paths.samples or tmat.shape[1] < paths.width:
        raise ValueError(f"tmat must have shape ({paths.paths.samples}, at least {paths.width}), "
                         f"not {shape_of(tmat)}")
    return tmat


cdef ndarray check_weight(ndarray weight):
    if weight.ndim != 2:
        raise ValueError(f"weight must have shape (nodes, D), not {shape_of(weight)}")
    return weight


cdef ndarray check_x(ndarray x, Py_ssize_t samples, ndarray weight):
    """Check that x has `samples` rows, or any number for -1, each as wide as a row of `weight`."""
    if is_blank(x):
        x = x.reshape(0, weight.shape[1])
    if x.ndim != 2 or x.shape[1] != weight.shape[1] or samples >= 0 and x.shape[0] != samples:
        raise ValueError(f"x must have shape ({'N' if samples < 0 else samples}, "
                         f"{weight.shape[1]}) for a weight of shape {shape_of(weight)}, "
                         f"not {shape_of(x)}")
    return x


cdef ndarray check_vec(ndarray vec, PathLists paths):
    vec = as_column(vec, "vec", "nodes")
    paths.check_rows(vec.shape[0], "vec")
    return vec


cdef tuple node_tables(PathLists paths, int kind, ndarray weight, ndarray bias):
    """Convert the weight and bias for a walk, and return (paths, weight, bias).

    If a table needs converting and has more rows than the paths have entries, only the touched rows
    are converted. The paths that are returned then index those rows.
    """
    if (weight is not None and not is_ready(weight, kind) and paths.entries < len(weight)
            or bias is not None and not is_ready(bias, kind) and paths.entries < len(bias)):
        rows, paths = paths.compacted()
        weight, bias = [None if table is None else table[rows] for table in (weight, bias)]
    return (paths, None if weight is None else as_type(weight, kind),
            None if bias is None else as_type(bias, kind))


cdef Classifier classifier_of(int kind, ndarray weight, ndarray bias, ndarray x) noexcept:
    cdef Classifier c
    c.kernels, c.bias, c.x = kernels_for(kind), data_of(bias), data_of(x)
    c.weight = Table(data_of(weight), 0 if weight is None else weight.shape[1])
    return c


cdef Walk tmat_walk(
    Operation operation, PathLists paths, ndarray tmat, ndarray weight, ndarray vec, ndarray x
) noexcept:
    """Describe a walk that reads or updates tmat, and computes in its type."""
    return Walk(
        operation=operation, paths=paths.paths,
        classifier=classifier_of(cnp.PyArray_TYPE(tmat), weight, vec, x), tmat=PyArray_BYTES(tmat),
        tmat_stride=bytes_from(tmat, 1), scale=1, per_sample=NULL, rows=NULL, slopes=NULL,
    )


cdef void walk(Walk job) noexcept:
    cdef void* python = release_gil_for(walk_nanoseconds(&job))
    walk_paths(&job)
    take_gil(python)


def bitcode_add(tmat, PathLists paths not None, vec):
    cdef ndarray t = check_tmat(as_real_target(tmat, "tmat"), paths)
    cdef ndarray v = check_vec(read_apart(vec, "vec", t, "tmat"), paths)
    paths, _, v = node_tables(paths, cnp.PyArray_TYPE(t), None, v)
    walk(tmat_walk(bitcode.ADD_BIAS, paths, t, None, v, None))


def bitcode_sub(tmat, PathLists paths not None):
    cdef ndarray t = check_tmat(as_real_target(tmat, "tmat"), paths)
    walk(tmat_walk(bitcode.SUBTRACT_BITS, paths, t, None, None, None))


def bitcode_sum(tmat, PathLists paths not None, scale):
    cdef ndarray t = as_array(tmat, "tmat")
    t = check_tmat(as_type(t, arithmetic_type(t, "tmat")), paths)
    cdef ndarray sums = new_vector(t.shape[0], t.descr)
    cdef Walk job = tmat_walk(bitcode.SUM_WHERE_SET, paths, t, None, None, None)
    job.scale, job.per_sample = read_number(scale, "scale"), PyArray_BYTES(sums)
    walk(job)
    return sums


def bitcode_mul(tmat, PathLists paths not None, weight, x):
    cdef ndarray t = check_tmat(as_real_target(tmat, "tmat"), paths)
    cdef ndarray w = check_weight(read_apart(weight, "weight", t, "tmat"))
    cdef ndarray rows = check_x(read_as_target(x, "x", t, "tmat"), t.shape[0], w)
    paths.check_rows(w.shape[0], "weight")
    paths, w, _ = node_tables(paths, cnp.PyArray_TYPE(t), w, None)
    walk(tmat_walk(bitcode.ADD_PRODUCTS, paths, t, w, None, rows))


def bitcode_mul_grad_error(x, PathLists paths not None, tmat, weight):
    cdef ndarray rows = as_real_target(x, "x")
    cdef ndarray t = check_tmat(read_as_target(tmat, "tmat", rows, "x"), paths)
    cdef ndarray w = check_weight(read_apart(weight, "weight", rows, "x"))
    check_x(rows, t.shape[0], w)
    paths.check_rows(w.shape[0], "weight")
    paths, w, _ = node_tables(paths, cnp.PyArray_TYPE(t), w, None)
    cdef Walk job = tmat_walk(bitcode.ADD_ROWS, paths, t, w, None, None)
    job.rows = PyArray_BYTES(rows)
    walk(job)


cdef ndarray on_paths(ndarray tmat, PathLists paths):
    """Copy the numbers of tmat that lie on the paths, end to end."""
    cdef ndarray entries = new_vector(paths.entries, tmat.descr)
    cdef Rearrangement job = Rearrangement(
        ragged_batch(paths.paths.offsets, paths.paths.samples, paths.width),
        cnp.PyArray_ITEMSIZE(tmat), PyArray_BYTES(tmat), PyArray_BYTES(entries),
    )
    cdef Py_ssize_t width = tmat.shape[1]
    cdef void* python = release_gil_for(paths.entries)
    layout.unpad(&job, width)
    take_gil(python)
    return entries


cdef ndarray sample_of_each_entry(PathLists paths):
    cdef ndarray samples = new_vector(paths.entries, INT64)
    list_owners(&paths.paths, int64_data(samples))
    return samples


cdef inline bint may_drift(const Scatter* job, PathLists paths) noexcept:
    """True if the root's float32 sum, which has a term for every sample, is too long for one run.
    """
    return job.kernels.itemsize == 4 and paths.paths.samples > RUN


cdef int add_at_nodes(ndarray target, Scatter job, PathLists paths) except -1:
    """Do a scatter-add that has one term for each entry of the paths."""
    if not may_drift(&job, paths):
        scatter_into(target, job)
        return 0
    cdef Py_ssize_t stretch = RUN * max(1, paths.entries // paths.paths.samples)
    cdef Status status
    job.target = PyArray_BYTES(target)
    with nogil:
        status = add_in_runs(&job, stretch)
    return raise_for(status)


cdef ndarray sums_at_nodes(const Shape* shape, Scatter job, PathLists paths):
    """Do add_at_nodes() into a new array of zeros."""
    if not may_drift(&job, paths):
        return scatter_into_zeros(shape, job)
    cdef Scatter no_columns = job  # it adds nothing, but gets the pages ready for that many rows
    no_columns.width = 0
    cdef ndarray sums = scatter_into_zeros(shape, no_columns)
    add_at_nodes(sums, job, paths)
    return sums


cdef Scatter weight_scatter(Selection nodes, ndarray x, ndarray samples, ndarray factors) noexcept:
    """Describe a scatter-add of factors[e] * x[samples[e]] to the row of entry e's node."""
    cdef Scatter job = plain_scatter(nodes, x.shape[1], x)
    job.source_rows, job.factors = int64_data(samples), PyArray_BYTES(factors)
    return job


def bitcode_add_grad(vec, PathLists paths not None, tmat):
    cdef ndarray v = check_vec(as_real_target(vec, "vec"), paths)
    cdef ndarray values = on_paths(check_tmat(read_as_target(tmat, "tmat", v, "vec"), paths), paths)
    cdef Selection nodes = select_rows(paths.nodes, paths.entries, v.shape[0])
    add_at_nodes(v, plain_scatter(nodes, 1, values), paths)


cdef ndarray places_in(rows, PathLists paths, ndarray values):
    """Check the `rows` of a SparseRows, and find the place of each entry's node among them."""
    cdef ndarray listed = read_integers(rows, "weight.rows", IndexError)
    if shape_of(listed) != (values.shape[0],):
        raise ValueError(f"weight.rows must have shape ({values.shape[0]},) to match "
                         f"weight.values, not {shape_of(listed)}")
    listed = checked_copy(listed, "weight.rows", INT64_MAX, "nodes")
    if (falls := listed[1:] <= listed[:len(listed) - 1]).any():
        raise ValueError("weight.rows must be sorted and unique, "
                         f"but {entry(listed, 'weight.rows', falls.argmax() + 1)}")
    touched, ranks = paths.unique_nodes()
    places = np.searchsorted(listed, touched)
    if (absent := np.append(listed, -1)[places] != touched).any():
        raise IndexError(f"weight.rows does not list node {touched[absent][0]}, which is on a path")
    return as_type(places[ranks], NPY_INT64)


def bitcode_mul_grad_weight(weight, listed_rows, PathLists paths not None, tmat, x):
    cdef ndarray w = check_weight(as_real_target(weight, "weight")), nodes = paths.nodes
    cdef ndarray t = check_tmat(read_as_target(tmat, "tmat", w, "weight"), paths)
    cdef ndarray rows = check_x(read_as_target(x, "x", w, "weight"), t.shape[0], w)
    if listed_rows is None:
        paths.check_rows(w.shape[0], "weight")
    else:
        nodes = places_in(listed_rows, paths, w)
    cdef ndarray samples = sample_of_each_entry(paths), factors = on_paths(t, paths)
    cdef Selection selection = select_rows(nodes, paths.entries, w.shape[0])
    add_at_nodes(w, weight_scatter(selection, rows, samples, factors), paths)
