"""Binds the hierarchical softmax: its loss and gradients, and its calls over all classes."""

import numpy as np

cimport cython
cimport numpy as cnp
from numpy cimport PyArray_BYTES, ndarray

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
    own_copy,
    read_flag,
    read_integer,
    read_integers,
    release_gil_for,
    shape_of,
    take_gil,
)
from seqkern._bind.bitcode cimport (
    check_weight,
    check_x,
    classifier_of,
    node_tables,
    sample_of_each_entry,
    sums_at_nodes,
    walk,
    weight_scatter,
)
from seqkern._bind.indexing cimport plain_scatter, select_rows
from seqkern._bind.offsets cimport Offsets, read_offsets, shape_with_rows
from seqkern._bind.paths cimport PathLists
from seqkern._bind.results cimport (
    FLOAT64,
    INT64,
    Shape,
    as_tuple,
    extend,
    new_matrix,
    new_vector,
    raise_for,
)
from seqkern._bind.trees cimport TreeTables
from seqkern._engine.ragged.indices cimport Selection
from seqkern._engine.ragged.scatter cimport Scatter
from seqkern._engine.trees cimport bitcode
from seqkern._engine.trees.all_classes cimport nanoseconds_per_class, score_all_classes
from seqkern._engine.trees.all_gradients cimport Gradients, find_all_gradients
from seqkern._engine.trees.bitcode cimport Classifier, Walk
from seqkern._engine.trees.draw cimport Draws, draw_labels, draw_nanoseconds
from seqkern._engine.trees.node_sums cimport Scaling, scale_samples
from seqkern._engine.trees.search cimport (
    Exclusions,
    Search,
    search_best,
    search_nanoseconds,
    settle,
)
from seqkern._simd.tree_table cimport Plan

cnp.import_array()


@cython.final
cdef class Softmax:
    """The checked arrays of one call, and what its backward pass needs."""

    cdef ndarray x, weight, bias
    # Each loss's gradient with respect to the logits on its path, and to its row of x.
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
        """Return unit_grad_x and the slopes, with each sample's multiplied by its `grad`."""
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
        """Return the gradients of x, weight and bias, and if `sparse`, the last two's rows."""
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
        grad_bias = sums_at_nodes(&bias_shape, plain_scatter(nodes, 1, factors), self.paths)
        return grad_x, grad_weight, grad_bias, rows


cdef Softmax read_softmax(x, Py_ssize_t samples, weight, bias, bint keep_x):
    """Check x, weight and bias. Only x is converted, and with `keep_x` it is a private copy."""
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
    """Check and convert the arguments of a call that may read any node of the tree."""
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
    """Return the losses, and if `for_backward`, the Softmax whose backward() differentiates them.
    """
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
    """Rebuild softmax_loss()'s Softmax, for an autograd that kept its arguments and arrays."""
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
    """Check topk's `exclude`, and fill `result`. Return the private copies that it points to."""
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
    """Check a batch of class_vectors(). Return private copies of x, as float64, and the labels."""
    cdef ndarray given = as_array(x, "x")
    cdef ndarray rows = own_copy(as_real(given, "x", cnp.NPY_FLOAT64), given)
    labels = as_column(read_integers(labels, "labels", IndexError), "labels", "N")
    if rows.ndim != 2 and not is_blank(rows) or rows.shape[0] != len(labels):
        raise ValueError(f"x must have shape ({len(labels)}, D), a row for each label, "
                         f"not {shape_of(rows)}")
    if not (finite := np.isfinite(rows)).all():
        raise ValueError(f"{entry(rows, 'x', finite.argmin())} is not finite")
    return rows, checked_copy(labels, "labels", classes, "classes")
