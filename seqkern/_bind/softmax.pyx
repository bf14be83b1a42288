"""The hierarchical softmax, and Paddle's bit-code kernels, which share its walk."""

import numpy as np

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport INT64_MAX, int64_t
from numpy cimport NPY_INT64, PyArray_BYTES, ndarray

from seqkern._base.status cimport Status
from seqkern._bind.arguments cimport (
    arithmetic_type,
    as_array,
    as_column,
    as_real,
    as_type,
    check_range,
    data_of,
    entry,
    int64_data,
    is_blank,
    is_ready,
    kernels_for,
    read_flag,
    read_integer,
    read_integers,
    read_number,
    shape_of,
)
from seqkern._bind.indexing cimport plain_scatter, scatter_into, scatter_into_zeros, select_rows
from seqkern._bind.ragged cimport shape_with_rows
from seqkern._bind.results cimport (
    FLOAT64,
    INT64,
    Shape,
    as_real_target,
    bytes_from,
    extend,
    new_matrix,
    new_vector,
    raise_for,
    read_apart,
    read_real,
)
from seqkern._bind.trees cimport PathLists, TreeTables
from seqkern._engine.ragged cimport layout
from seqkern._engine.ragged.batch cimport ragged_batch
from seqkern._engine.ragged.indices cimport Selection
from seqkern._engine.ragged.layout cimport Rearrangement
from seqkern._engine.ragged.scatter cimport Scatter
from seqkern._engine.trees cimport bitcode
from seqkern._engine.trees.all_classes cimport find_log_probs
from seqkern._engine.trees.bitcode cimport Classifier, Operation, Walk, walk_paths
from seqkern._engine.trees.search cimport UNSETTLED, Search, draw_labels, search_best, select_best
from seqkern._simd.tree_table cimport Split, Table

cnp.import_array()

# Samples that topk scores in full at a time: enough to repay packing the weights, within a size.
cdef Py_ssize_t DENSE_SAMPLES = 1024
cdef Py_ssize_t DENSE_BYTES = 32 << 20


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
    """`samples` is -1 for any number."""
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
    """Paths, weight and bias for a walk. If a table needs converting, only its touched rows are."""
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
    return Walk(operation, paths.paths, classifier_of(cnp.PyArray_TYPE(tmat), weight, vec, x),
                PyArray_BYTES(tmat), bytes_from(tmat, 1), 1, NULL, NULL, NULL)


cdef void walk(Walk job) noexcept:
    with nogil:
        walk_paths(&job)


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
    cdef ndarray rows = check_x(read_real(x, "x", t, "tmat"), t.shape[0], w)
    paths.check_rows(w.shape[0], "weight")
    paths, w, _ = node_tables(paths, cnp.PyArray_TYPE(t), w, None)
    walk(tmat_walk(bitcode.ADD_PRODUCTS, paths, t, w, None, rows))


def bitcode_mul_grad_error(x, PathLists paths not None, tmat, weight):
    cdef ndarray rows = as_real_target(x, "x")
    cdef ndarray t = check_tmat(read_real(tmat, "tmat", rows, "x"), paths)
    cdef ndarray w = check_weight(read_apart(weight, "weight", rows, "x"))
    check_x(rows, t.shape[0], w)
    paths.check_rows(w.shape[0], "weight")
    paths, w, _ = node_tables(paths, cnp.PyArray_TYPE(t), w, None)
    cdef Walk job = tmat_walk(bitcode.ADD_ROWS, paths, t, w, None, None)
    job.rows = PyArray_BYTES(rows)
    walk(job)


cdef ndarray on_paths(ndarray tmat, PathLists paths):
    """The entries of tmat that lie on the paths, end to end."""
    cdef ndarray entries = new_vector(paths.entries, tmat.descr)
    cdef Rearrangement job = Rearrangement(
        ragged_batch(paths.paths.offsets, paths.paths.samples, paths.width),
        cnp.PyArray_ITEMSIZE(tmat), PyArray_BYTES(tmat), PyArray_BYTES(entries),
    )
    cdef Py_ssize_t width = tmat.shape[1]
    with nogil:
        layout.unpad(&job, width)
    return entries


cdef ndarray sample_of_each_entry(PathLists paths):
    cdef ndarray samples = new_vector(paths.entries, INT64)
    cdef int64_t* data = int64_data(samples)
    cdef Py_ssize_t sample, place
    with nogil:
        for sample in range(paths.paths.samples):
            for place in range(paths.paths.offsets[sample], paths.paths.offsets[sample + 1]):
                data[place] = sample
    return samples


cdef Scatter weight_scatter(Selection nodes, ndarray x, ndarray samples, ndarray factors) noexcept:
    """Adds factors[e] * x[samples[e]] to the row of entry e's node."""
    cdef Scatter job = plain_scatter(nodes, x.shape[1], x)
    job.source_rows, job.factors = int64_data(samples), PyArray_BYTES(factors)
    return job


def bitcode_add_grad(vec, PathLists paths not None, tmat):
    cdef ndarray v = check_vec(as_real_target(vec, "vec"), paths)
    cdef ndarray values = on_paths(check_tmat(read_real(tmat, "tmat", v, "vec"), paths), paths)
    scatter_into(v, plain_scatter(select_rows(paths.nodes, paths.entries, v.shape[0]), 1, values))


cdef ndarray places_in(rows, PathLists paths, ndarray values):
    """Where each entry's node is listed in the rows of a SparseRows."""
    cdef ndarray listed = read_integers(rows, "weight.rows", IndexError)
    if shape_of(listed) != (values.shape[0],):
        raise ValueError(f"weight.rows must have shape ({values.shape[0]},) to match "
                         f"weight.values, not {shape_of(listed)}")
    check_range(listed, "weight.rows", 0, INT64_MAX, "nodes")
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
    cdef ndarray t = check_tmat(read_real(tmat, "tmat", w, "weight"), paths)
    cdef ndarray rows = check_x(read_real(x, "x", w, "weight"), t.shape[0], w)
    if listed_rows is None:
        paths.check_rows(w.shape[0], "weight")
    else:
        nodes = places_in(listed_rows, paths, w)
    cdef ndarray samples = sample_of_each_entry(paths), factors = on_paths(t, paths)
    scatter_into(
        w, weight_scatter(select_rows(nodes, paths.entries, w.shape[0]), rows, samples, factors)
    )


@cython.final
cdef class Softmax:
    """The checked arrays of one call, and what its backward pass needs."""

    cdef ndarray x, weight, bias, slopes, unit_grad_x
    cdef int kind
    cdef Py_ssize_t weight_rows
    cdef Shape bias_shape
    cdef Classifier classifier
    cdef PathLists paths

    def backward(self, grad, sparse):
        """The gradients of x, weight and bias, and the rows of the last two if sparse."""
        cdef ndarray factors = self.slopes, samples = sample_of_each_entry(self.paths), rows = None
        cdef bint compact = read_flag(sparse, "sparse")
        if grad is None:
            grad_x = self.unit_grad_x.copy()
        else:
            grad = as_real(as_array(grad, "grad"), "grad", self.kind)
            if grad.ndim == 0:
                grad = np.full(len(self.x), grad)
            grad = as_column(grad, "grad", "N")
            if len(grad) != len(self.x):
                raise ValueError(f"grad has {len(grad)} entries, but x has {len(self.x)} rows")
            with np.errstate(all="ignore"):
                grad_x, factors = self.unit_grad_x * grad[:, None], factors * grad.take(samples)

        cdef Shape shape, bias_shape = self.bias_shape
        shape_with_rows(&shape, self.weight_rows, self.x, 1)
        cdef Selection nodes = select_rows(self.paths.nodes, self.paths.entries, shape.dims[0])
        if compact:
            rows, ranks = self.paths.unique_nodes()
            shape.dims[0] = bias_shape.dims[0] = len(rows)
            nodes = select_rows(ranks, self.paths.entries, len(rows))
        grad_weight = scatter_into_zeros(&shape, weight_scatter(nodes, self.x, samples, factors))
        if self.bias is None:
            return grad_x, grad_weight, None, rows
        return (grad_x, grad_weight,
                scatter_into_zeros(&bias_shape, plain_scatter(nodes, 1, factors)), rows)


cdef Softmax read_softmax(x, Py_ssize_t samples, weight, bias):
    cdef Softmax call = Softmax.__new__(Softmax)
    call.weight = as_array(weight, "weight")
    call.kind = arithmetic_type(call.weight, "weight")
    call.x = as_real(as_array(x, "x"), "x", call.kind)
    if is_blank(call.weight) and call.x.ndim == 2:
        call.weight = call.weight.reshape(0, call.x.shape[1])
    call.x = check_x(call.x, samples, check_weight(call.weight))
    call.weight_rows = len(call.weight)
    if bias is not None:
        call.bias = as_array(bias, "bias")
        arithmetic_type(call.bias, "bias")
        extend(&call.bias_shape, call.bias.shape, call.bias.ndim)
        if len(as_column(call.bias, "bias", "nodes")) != len(call.weight):
            raise ValueError(f"bias has {len(call.bias)} rows, but weight has {len(call.weight)}")
    return call


cdef Softmax read_softmax_for_tree(x, TreeTables tree, weight, bias):
    cdef Softmax call = read_softmax(x, -1, weight, bias)
    if len(call.weight) < tree.classes - 1:
        raise ValueError(
            f"weight has {len(call.weight)} rows, but the tree has {tree.classes - 1} nodes"
        )
    call.weight = as_type(call.weight, call.kind)
    call.bias = None if bias is None else as_type(call.bias, call.kind)
    call.classifier = classifier_of(call.kind, call.weight, call.bias, call.x)
    return call


def softmax_loss(x, PathLists paths not None, weight, bias, bint for_backward):
    """The losses, and the object whose backward() gives their gradients."""
    cdef Softmax call = read_softmax(x, paths.paths.samples, weight, bias)
    paths.check_rows(call.weight.shape[0], "weight")
    cdef ndarray losses = new_vector(paths.paths.samples, call.x.descr)
    if for_backward:
        call.paths, call.slopes = paths, new_vector(paths.entries, call.x.descr)
        call.unit_grad_x = new_matrix(call.x.shape[0], call.x.shape[1], call.x.descr)
    paths, call.weight, call.bias = node_tables(paths, call.kind, call.weight, call.bias)
    call.classifier = classifier_of(call.kind, call.weight, call.bias, call.x)
    walk(Walk(bitcode.LOSS, paths.paths, call.classifier, NULL, 0, 1, PyArray_BYTES(losses),
              data_of(call.unit_grad_x), data_of(call.slopes)))
    return losses, call if for_backward else None


cdef int all_log_probs(Classifier classifier, ndarray x, TreeTables tree, ndarray out) except -1:
    cdef const Split* splits = tree.plan()
    cdef Py_ssize_t samples = x.shape[0]
    cdef char* data = PyArray_BYTES(out)
    cdef Status status
    classifier.x = PyArray_BYTES(x)
    with nogil:
        status = find_log_probs(&classifier, samples, splits, tree.classes, data)
    return raise_for(status)


def softmax_log_probs(x, TreeTables tree not None, weight, bias):
    cdef Softmax call = read_softmax_for_tree(x, tree, weight, bias)
    cdef ndarray result = new_matrix(call.x.shape[0], tree.classes, call.x.descr)
    all_log_probs(call.classifier, call.x, tree, result)
    return result


cdef int settle(const Search* search, ndarray x, TreeTables tree) except -1:
    """Score every class for the samples on which the search gave up."""
    cdef ndarray samples = new_vector(search.samples, INT64), rows
    cdef int64_t* listed = int64_data(samples)
    cdef Py_ssize_t total = 0, first = 0, i
    for i in range(search.samples):
        listed[total] = i
        total += search.labels[i * search.k] == UNSETTLED
    if total == 0:
        return 0
    cdef Py_ssize_t fitting = DENSE_BYTES // (tree.classes * cnp.PyArray_ITEMSIZE(x))
    cdef Py_ssize_t count = min(total, DENSE_SAMPLES, max(32, fitting))
    cdef ndarray scores = new_matrix(count, tree.classes, x.descr)
    cdef const char* score_data = PyArray_BYTES(scores)
    cdef Status status
    for i in range((total + count - 1) // count, 0, -1):
        count = (total - first) // i
        if total == search.samples:
            rows = x[first:first + count]
        else:
            rows = x.take(samples[first:first + count], axis=0)
        all_log_probs(search.classifier, rows, tree, scores)
        with nogil:
            status = select_best(search, listed + first, count, score_data)
        raise_for(status)
        PyErr_CheckSignals()
        first += count
    return 0


def softmax_topk(x, TreeTables tree not None, weight, bias, k):
    cdef Softmax call = read_softmax_for_tree(x, tree, weight, bias)
    k = read_integer(k, "k")
    if not 1 <= k <= tree.classes:
        raise ValueError(f"k must be from 1 to the number of classes, {tree.classes}, not {k}")
    cdef ndarray labels = new_matrix(call.x.shape[0], k, INT64)
    cdef ndarray log_probs = new_matrix(call.x.shape[0], k, call.x.descr)
    cdef Search search = Search(
        tree.tree, call.classifier, call.x.shape[0], k, int64_data(labels), PyArray_BYTES(log_probs)
    )
    cdef Status status
    with nogil:
        status = search_best(&search)
    raise_for(status)
    settle(&search, call.x, tree)
    return labels, log_probs


def softmax_sample(x, TreeTables tree not None, weight, bias, rng):
    cdef Softmax call = read_softmax_for_tree(x, tree, weight, bias)
    cdef Py_ssize_t samples = call.x.shape[0]
    cdef ndarray labels = new_vector(samples, INT64), uniforms = new_vector(samples, FLOAT64)
    try:
        generator = np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise type(error)(f"rng must be a Generator or a seed, not {rng!r}: {error}") from None
    generator.random(out=uniforms)
    cdef const double* uniform_data = <const double*>PyArray_BYTES(uniforms)
    cdef Search search = Search(tree.tree, call.classifier, samples, 1, int64_data(labels), NULL)
    cdef Status status
    with nogil:
        status = draw_labels(&search, uniform_data)
    raise_for(status)
    return labels
