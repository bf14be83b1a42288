"""The hierarchical softmax, and Paddle's bit-code kernels, which share its walk."""

import numpy as np

cimport cython
cimport numpy as cnp
from libc.stdint cimport INT64_MAX
from numpy cimport NPY_INT64, PyArray_BYTES, ndarray

from seqkern._base.status cimport Status
from seqkern._bind.arguments cimport (
    arithmetic_type,
    as_array,
    as_column,
    as_real,
    as_type,
    checked_copy,
    data_of,
    entry,
    int64_data,
    is_blank,
    is_ready,
    kernels_for,
    own_copy,
    read_flag,
    read_integer,
    read_integers,
    read_number,
    release_gil_for,
    shape_of,
    take_gil,
)
from seqkern._bind.indexing cimport plain_scatter, scatter_into, scatter_into_zeros, select_rows
from seqkern._bind.ragged cimport Offsets, read_offsets, shape_with_rows
from seqkern._bind.results cimport (
    FLOAT64,
    INT64,
    Shape,
    as_real_target,
    as_tuple,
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
from seqkern._engine.trees.all_classes cimport nanoseconds_per_class, score_all_classes
from seqkern._engine.trees.all_gradients cimport Gradients, find_all_gradients
from seqkern._engine.trees.bitcode cimport (
    Classifier,
    Operation,
    Walk,
    walk_nanoseconds,
    walk_paths,
)
from seqkern._engine.trees.draw cimport Draws, draw_labels, draw_nanoseconds
from seqkern._engine.trees.node_sums cimport RUN, Scaling, add_in_runs, list_owners, scale_samples
from seqkern._engine.trees.search cimport (
    Exclusions,
    Search,
    search_best,
    search_nanoseconds,
    settle,
)
from seqkern._simd.tree_table cimport Plan, Table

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
    cdef void* python = release_gil_for(paths.entries)
    layout.unpad(&job, width)
    take_gil(python)
    return entries


cdef ndarray sample_of_each_entry(PathLists paths):
    cdef ndarray samples = new_vector(paths.entries, INT64)
    list_owners(&paths.paths, int64_data(samples))
    return samples


cdef inline bint may_drift(const Scatter* job, PathLists paths) noexcept:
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
    """The same, into new zeros."""
    if not may_drift(&job, paths):
        return scatter_into_zeros(shape, job)
    cdef Scatter no_columns = job  # it adds nothing, but gets the pages ready for that many rows
    no_columns.width = 0
    cdef ndarray sums = scatter_into_zeros(shape, no_columns)
    add_at_nodes(sums, job, paths)
    return sums


cdef Scatter weight_scatter(Selection nodes, ndarray x, ndarray samples, ndarray factors) noexcept:
    """Adds factors[e] * x[samples[e]] to the row of entry e's node."""
    cdef Scatter job = plain_scatter(nodes, x.shape[1], x)
    job.source_rows, job.factors = int64_data(samples), PyArray_BYTES(factors)
    return job


def bitcode_add_grad(vec, PathLists paths not None, tmat):
    cdef ndarray v = check_vec(as_real_target(vec, "vec"), paths)
    cdef ndarray values = on_paths(check_tmat(read_real(tmat, "tmat", v, "vec"), paths), paths)
    cdef Selection nodes = select_rows(paths.nodes, paths.entries, v.shape[0])
    add_at_nodes(v, plain_scatter(nodes, 1, values), paths)


cdef ndarray places_in(rows, PathLists paths, ndarray values):
    """Where each entry's node is listed in the rows of a SparseRows."""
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
    cdef ndarray t = check_tmat(read_real(tmat, "tmat", w, "weight"), paths)
    cdef ndarray rows = check_x(read_real(x, "x", w, "weight"), t.shape[0], w)
    if listed_rows is None:
        paths.check_rows(w.shape[0], "weight")
    else:
        nodes = places_in(listed_rows, paths, w)
    cdef ndarray samples = sample_of_each_entry(paths), factors = on_paths(t, paths)
    cdef Selection selection = select_rows(nodes, paths.entries, w.shape[0])
    add_at_nodes(w, weight_scatter(selection, rows, samples, factors), paths)


@cython.final
cdef class Softmax:
    """The checked arrays of one call, and what its backward pass needs."""

    cdef ndarray x, weight, bias
    cdef readonly ndarray slopes, unit_grad_x
    cdef int kind
    cdef Py_ssize_t weight_rows
    cdef Shape bias_shape
    cdef Classifier classifier
    cdef PathLists paths

    cdef ndarray read_grad(self, value):
        cdef ndarray grad = as_real(as_array(value, "grad"), "grad", self.kind)
        if grad.ndim == 0:
            return grad.repeat(self.x.shape[0])
        if len(as_column(grad, "grad", "N")) != len(self.x):
            raise ValueError(f"grad has {len(grad)} entries, but x has {len(self.x)} rows")
        return grad

    cdef tuple scaled_by(self, ndarray grad):
        """The gradient of x, and the slopes."""
        cdef ndarray grad_x = new_matrix(self.x.shape[0], self.x.shape[1], self.x.descr)
        cdef ndarray slopes = new_vector(self.paths.entries, self.x.descr)
        cdef Scaling rows = Scaling(
            itemsize=cnp.PyArray_ITEMSIZE(grad), samples=self.x.shape[0], offsets=NULL,
            width=self.x.shape[1], factors=PyArray_BYTES(grad),
            source=PyArray_BYTES(self.unit_grad_x), out=PyArray_BYTES(grad_x),
        )
        cdef Scaling entries = rows
        entries.offsets = self.paths.paths.offsets
        entries.source, entries.out = PyArray_BYTES(self.slopes), PyArray_BYTES(slopes)
        cdef void* python = release_gil_for(rows.samples * (10 + rows.width / 4.0))
        scale_samples(rows)
        scale_samples(entries)
        take_gil(python)
        return grad_x, slopes

    def backward(self, grad, sparse):
        """The gradients of x, weight and bias, and the rows of the last two if sparse."""
        cdef ndarray factors = self.slopes, samples = sample_of_each_entry(self.paths), rows = None
        cdef bint compact = read_flag(sparse, "sparse")
        if grad is None:
            grad_x = self.unit_grad_x.copy()
        else:
            grad_x, factors = self.scaled_by(self.read_grad(grad))

        cdef Shape shape, bias_shape = self.bias_shape
        shape_with_rows(&shape, self.weight_rows, self.x, 1)
        cdef Selection nodes = select_rows(self.paths.nodes, self.paths.entries, shape.dims[0])
        if compact:
            rows, ranks = self.paths.unique_nodes()
            shape.dims[0] = bias_shape.dims[0] = len(rows)
            nodes = select_rows(ranks, self.paths.entries, len(rows))
        cdef Scatter products = weight_scatter(nodes, self.x, samples, factors)
        grad_weight = sums_at_nodes(&shape, products, self.paths)
        if self.bias is None:
            return grad_x, grad_weight, None, rows
        return (grad_x, grad_weight,
                sums_at_nodes(&bias_shape, plain_scatter(nodes, 1, factors), self.paths), rows)


cdef Softmax read_softmax(x, Py_ssize_t samples, weight, bias, bint keep_x):
    cdef Softmax call = Softmax.__new__(Softmax)
    call.weight = as_array(weight, "weight")
    call.kind = arithmetic_type(call.weight, "weight")
    cdef ndarray given = as_array(x, "x")
    call.x = as_real(given, "x", call.kind)
    if keep_x:
        call.x = own_copy(call.x, given)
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
    cdef Softmax call = read_softmax(x, -1, weight, bias, False)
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
    cdef Softmax call = read_softmax(x, paths.paths.samples, weight, bias, for_backward)
    paths.check_rows(call.weight.shape[0], "weight")
    cdef ndarray losses = new_vector(paths.paths.samples, call.x.descr)
    if for_backward:
        call.paths, call.slopes = paths, new_vector(paths.entries, call.x.descr)
        call.unit_grad_x = new_matrix(call.x.shape[0], call.x.shape[1], call.x.descr)
    paths, call.weight, call.bias = node_tables(paths, call.kind, call.weight, call.bias)
    call.classifier = classifier_of(call.kind, call.weight, call.bias, call.x)
    walk(Walk(
        operation=bitcode.LOSS, paths=paths.paths, classifier=call.classifier, tmat=NULL,
        tmat_stride=0, scale=1, per_sample=PyArray_BYTES(losses), rows=data_of(call.unit_grad_x),
        slopes=data_of(call.slopes),
    ))
    return losses, call if for_backward else None


def softmax_restored(x, PathLists paths not None, weight, bias, unit_grad_x, slopes):
    """softmax_loss()'s object again, for an autograd that has kept its arguments and arrays."""
    cdef Softmax call = read_softmax(x, paths.paths.samples, weight, bias, False)
    paths.check_rows(call.weight.shape[0], "weight")
    call.paths, call.slopes = paths, as_real(as_array(slopes, "slopes"), "slopes", call.kind)
    call.unit_grad_x = as_real(as_array(unit_grad_x, "unit_grad_x"), "unit_grad_x", call.kind)
    if shape_of(call.slopes) != (paths.entries,) or shape_of(call.unit_grad_x) != shape_of(call.x):
        raise ValueError("the saved arrays are not those of these arguments")
    return call


cdef double scoring_nanoseconds(Softmax call, Py_ssize_t samples, TreeTables tree) noexcept:
    return nanoseconds_per_class(&call.classifier, samples) * samples * tree.classes


def softmax_log_probs(x, TreeTables tree not None, weight, bias):
    cdef Softmax call = read_softmax_for_tree(x, tree, weight, bias)
    cdef Py_ssize_t samples = call.x.shape[0]
    cdef ndarray result = new_matrix(samples, tree.classes, call.x.descr)
    cdef const Plan* plan = tree.plan()
    cdef char* out = PyArray_BYTES(result)
    cdef void* python = release_gil_for(scoring_nanoseconds(call, samples, tree))
    cdef Status status = score_all_classes(&call.classifier, samples, plan, NULL, out)
    take_gil(python)
    raise_for(status)
    return result


def softmax_log_probs_grad(grad, x, TreeTables tree not None, weight, bias):
    cdef Softmax call = read_softmax_for_tree(x, tree, weight, bias)
    cdef Py_ssize_t samples = call.x.shape[0]
    cdef ndarray given = as_real(as_array(grad, "grad"), "grad", call.kind)
    if shape_of(given) != (samples, tree.classes) and not (is_blank(given) and samples == 0):
        raise ValueError(f"grad must have shape ({samples}, {tree.classes}), a row for each of x "
                         f"and a column for each class, not {shape_of(given)}")
    cdef ndarray grad_x = np.zeros(shape_of(call.x), call.x.descr)
    cdef ndarray grad_weight = np.zeros(shape_of(call.weight), call.x.descr)
    cdef ndarray grad_bias = None
    if bias is not None:
        grad_bias = np.zeros(as_tuple(&call.bias_shape), call.x.descr)
    cdef Gradients out = Gradients(
        x=data_of(grad_x), weight=data_of(grad_weight), bias=data_of(grad_bias)
    )
    cdef const Plan* plan = tree.plan()
    cdef const char* grad_data = PyArray_BYTES(given)
    cdef void* python = release_gil_for(3 * scoring_nanoseconds(call, samples, tree))
    cdef Status status = find_all_gradients(&call.classifier, samples, plan, grad_data, out)
    take_gil(python)
    raise_for(status)
    return grad_x, grad_weight, grad_bias


cdef tuple read_exclusions(exclude, Py_ssize_t samples, Py_ssize_t classes, Exclusions* result):
    """Returns the private copies that `result` points to."""
    # A list of two could as well be the histories of two samples.
    if not isinstance(exclude, tuple) or len(exclude) != 2:
        raise TypeError("exclude must be the tuple (labels, offsets); concat() makes it from one "
                        "sequence of classes for each sample")
    cdef ndarray labels = read_integers(exclude[0], "exclude's labels", IndexError)
    labels = as_column(labels, "exclude's labels", "K")
    labels = checked_copy(labels, "exclude's labels", classes, "classes")
    cdef Offsets offsets = read_offsets(exclude[1], labels.shape[0], "exclude's labels")
    if offsets.batch.sequences != samples:
        raise ValueError(
            f"exclude has {offsets.batch.sequences} sequences, but x has {samples} rows"
        )
    result[0] = Exclusions(labels=int64_data(labels), offsets=int64_data(offsets.array),
                           longest=offsets.batch.longest)
    return labels, offsets


def softmax_topk(x, TreeTables tree not None, weight, bias, k, exclude):
    cdef Softmax call = read_softmax_for_tree(x, tree, weight, bias)
    cdef Py_ssize_t samples = call.x.shape[0], unsettled = 0
    k = read_integer(k, "k")
    if not 1 <= k <= tree.classes:
        raise ValueError(f"k must be from 1 to the number of classes, {tree.classes}, not {k}")
    cdef Exclusions exclusions = Exclusions(labels=NULL, offsets=NULL, longest=0)
    if exclude is not None:
        exclude = read_exclusions(exclude, samples, tree.classes, &exclusions)
    cdef ndarray labels = new_matrix(samples, k, INT64)
    cdef ndarray log_probs = new_matrix(samples, k, call.x.descr)
    cdef Search search = Search(
        tree=tree.tree, classifier=call.classifier, samples=samples, k=k, exclusions=exclusions,
        labels=int64_data(labels), log_probs=PyArray_BYTES(log_probs),
    )
    cdef void* python = release_gil_for(samples * search_nanoseconds(&search))
    cdef Status status = search_best(&search, &unsettled)
    take_gil(python)
    raise_for(status)
    cdef const Plan* plan
    if unsettled:
        plan = tree.plan()
        python = release_gil_for(scoring_nanoseconds(call, unsettled, tree))
        status = settle(&search, unsettled, plan)
        take_gil(python)
        raise_for(status)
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
    cdef Draws draws = Draws(
        tree=tree.tree, classifier=call.classifier, samples=samples,
        uniforms=<const double*>PyArray_BYTES(uniforms), labels=int64_data(labels),
    )
    cdef void* python = release_gil_for(samples * draw_nanoseconds(&draws))
    cdef Status status = draw_labels(&draws)
    take_gil(python)
    raise_for(status)
    return labels


def read_labelled_rows(x, labels, Py_ssize_t classes):
    """Private copies: finite float64 rows, and a class for each."""
    cdef ndarray given = as_array(x, "x")
    cdef ndarray rows = own_copy(as_real(given, "x", cnp.NPY_FLOAT64), given)
    labels = as_column(read_integers(labels, "labels", IndexError), "labels", "N")
    if rows.ndim != 2 and not is_blank(rows) or rows.shape[0] != len(labels):
        raise ValueError(f"x must have shape ({len(labels)}, D), a row for each label, "
                         f"not {shape_of(rows)}")
    if not (finite := np.isfinite(rows)).all():
        raise ValueError(f"{entry(rows, 'x', finite.argmin())} is not finite")
    return rows, checked_copy(labels, "labels", classes, "classes")
