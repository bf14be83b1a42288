# The hierarchical softmax.

from seqkern._loops cimport tree_search
from seqkern._loops.all_classes cimport find_log_probs
from seqkern._loops.tree_search cimport Search

# Samples that topk scores in full at a time: enough to repay packing the weights, within a size.
cdef Py_ssize_t DENSE_SAMPLES = 1024
cdef Py_ssize_t DENSE_BYTES = 32 << 20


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
        total += search.labels[i * search.k] == tree_search.UNSETTLED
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
            status = tree_search.select_best(search, listed + first, count, score_data)
        raise_for(status)
        check_between_passes()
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
        status = tree_search.search_best(&search)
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
        status = tree_search.draw_labels(&search, uniform_data)
    raise_for(status)
    return labels
