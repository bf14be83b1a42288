"""Binds pooling and softmax over each sequence's rows, and their gradients."""

import numpy as np

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t
from numpy cimport PyArray_BYTES, ndarray

from seqkern._base.status cimport Status
from seqkern._bind.arguments cimport (
    arithmetic_type,
    as_array,
    as_column,
    as_real,
    as_type,
    check_range,
    checked_copy,
    data_of,
    int64_data,
    is_ready,
    kernels_for,
    read_flag,
    read_integers,
    release_gil_for,
    shape_of,
    take_gil,
)
from seqkern._bind.indexing cimport plain_scatter, scatter_into_zeros, select_rows, unique_rows
from seqkern._bind.offsets cimport Offsets, as_rows, read_offsets, shape_with_rows
from seqkern._bind.results cimport (
    INT64,
    Shape,
    dtype_for,
    new_array,
    new_vector,
    raise_for,
    read_gradient,
    row_width,
)
from seqkern._engine.ragged cimport pooling
from seqkern._engine.ragged.indices cimport Selection
from seqkern._engine.ragged.pooling cimport Pooling, Routing, nanoseconds_to_read
from seqkern._engine.ragged.scatter cimport Scatter
from seqkern._simd.pool_table cimport MAX, MEAN, SUM, Bags, PoolMode, Softmax, Spreading

cnp.import_array()

cdef tuple MODES = ("sum", "mean", "max")


cdef ndarray read_grad(grad, const Shape* shape, int kind):
    if grad is None:
        raise TypeError("grad must be an array, not None")
    return read_gradient(grad, "grad", shape, kind)


@cython.final
@cython.internal
cdef class Pool:
    """The checked arguments of a pooling."""

    cdef ndarray values, index, weights
    cdef ndarray job_values, job_index  # what `job` points into, after attach_values()
    cdef Offsets offsets
    cdef int kind
    cdef Shape result
    cdef Pooling job

    cdef int attach_values(self) except -1:
        """Point the job at the values, which are converted if they must be.

        If a table needs converting and the index is shorter, only the indexed rows are converted.
        """
        self.job_values, self.job_index = self.values, self.index
        if (self.index is not None and self.index.shape[0] < self.values.shape[0]
                and not is_ready(self.values, self.kind)):
            self.job_values = self.values[self.index]
            self.job_index = np.arange(self.index.shape[0], dtype=np.int64)
        self.job_values = as_type(self.job_values, self.kind)
        self.job.bags.values = PyArray_BYTES(self.job_values)
        self.job.bags.last_value_row = self.job_values.shape[0] - 1
        self.job.bags.index = <int64_t*>data_of(self.job_index)
        return 0

    cdef void* release_gil(self) noexcept:
        return release_gil_for(
            nanoseconds_to_read(self.job.kernels, &self.job.batch, self.job.bags.width)
        )


cdef Pool read_pool(values, offsets, mode, weights, index, bint for_writing):
    """Check the arguments of a pooling, or with `for_writing`, of its gradient.

    An index that says where to write is copied, so that no other thread can change it after its
    check. The loops that only read guard themselves.
    """
    cdef Pool pool = Pool.__new__(Pool)
    if not isinstance(mode, str) or mode not in MODES:
        raise ValueError(f"mode must be one of {MODES}, not {mode!r}")
    cdef PoolMode number = <PoolMode><int>MODES.index(mode)
    pool.values = as_rows(values, "values")
    pool.kind = arithmetic_type(pool.values, "values")
    cdef Py_ssize_t rows = pool.values.shape[0]
    if index is not None:
        column = as_column(read_integers(index, "index", IndexError), "index", "rows")
        if for_writing:
            pool.index = checked_copy(column, "index", rows, "rows of values")
        else:
            check_range(column, "index", 0, rows, "rows of values")
            pool.index = as_type(column, cnp.NPY_INT64)
        rows = pool.index.shape[0]
    pool.offsets = read_offsets(offsets, rows, "values" if index is None else "index")
    if weights is not None:
        if number != SUM:
            raise ValueError(f"weights need mode 'sum', not {mode!r}")
        pool.weights = as_array(weights, "weights")
        if as_column(pool.weights, "weights", "rows").shape[0] != rows:
            raise ValueError(f"weights must have one number for each of the {rows} rows, "
                             f"not shape {shape_of(pool.weights)}")
        pool.weights = as_real(pool.weights, "weights", pool.kind)
    shape_with_rows(&pool.result, pool.offsets.batch.sequences, pool.values, 1)
    pool.job = Pooling(
        kernels=kernels_for(pool.kind), batch=pool.offsets.batch,
        bags=Bags(mode=number, values=NULL, width=row_width(pool.values),
                  offsets=pool.offsets.batch.offsets, rows=rows, index=NULL, last_value_row=0,
                  rows_ahead=0, weights=data_of(pool.weights)),
    )
    return pool


def sequence_pool(values, offsets, mode, weights, index):
    cdef Pool pool = read_pool(values, offsets, mode, weights, index, False)
    pool.attach_values()
    cdef ndarray out = new_array(&pool.result, dtype_for(pool.kind))
    cdef char* target = PyArray_BYTES(out)
    cdef void* python = pool.release_gil()
    cdef Status status = pooling.pool(&pool.job, target)
    take_gil(python)
    raise_for(status)
    return out


cdef int spread(Pool pool, ndarray grad, ndarray grad_rows, ndarray grad_weights) except -1:
    """Compute the gradients of the rows and of the weights of a sum or mean. Either may be None."""
    cdef Spreading spreading = Spreading(
        grad=PyArray_BYTES(grad), grad_rows=data_of(grad_rows), grad_weights=data_of(grad_weights)
    )
    if grad_weights is not None:
        pool.attach_values()
    cdef void* python = pool.release_gil()
    cdef Status status = pooling.spread(&pool.job, spreading)
    take_gil(python)
    return raise_for(status)


cdef ndarray scatter_maxima(Pool pool, ndarray grad, ndarray target_rows, const Shape* shape):
    """Compute the values' gradient for "max": each number goes to the row of its maximum."""
    cdef Py_ssize_t count = cnp.PyArray_SIZE(grad) if pool.job.batch.rows else 0
    cdef ndarray places = new_vector(count, INT64), amounts = new_vector(count, grad.descr)
    cdef Routing routing = Routing(
        grad=PyArray_BYTES(grad), target_rows=<int64_t*>data_of(target_rows),
        places=int64_data(places), amounts=PyArray_BYTES(amounts),
    )
    cdef void* python
    cdef Status status
    if count:
        pool.attach_values()
        python = pool.release_gil()
        status = pooling.route_maxima(&pool.job, routing)
        take_gil(python)
        raise_for(status)
    cdef Selection numbers = select_rows(places, count, shape.dims[0] * pool.job.bags.width)
    return scatter_into_zeros(shape, plain_scatter(numbers, 1, amounts))


cdef ndarray scatter_sums(Pool pool, ndarray grad, ndarray target_rows, const Shape* shape):
    """Compute the table's gradient for a sum or mean of the rows that an index names."""
    cdef Py_ssize_t rows = pool.job.batch.rows
    cdef ndarray sequences = new_vector(rows, INT64)
    pooling.label_rows(&pool.job.batch, int64_data(sequences))
    if pool.job.bags.mode == MEAN and rows:
        lengths = np.maximum(np.diff(pool.offsets.array), 1).astype(grad.descr)
        grad = grad.reshape(len(lengths), pool.job.bags.width) / lengths[:, None]
    cdef Scatter job = plain_scatter(
        select_rows(target_rows, rows, shape.dims[0]), pool.job.bags.width, grad
    )
    job.source_rows, job.factors = int64_data(sequences), pool.job.bags.weights
    return scatter_into_zeros(shape, job)


def sequence_pool_grad(grad, values, offsets, mode, weights, index, sparse):
    """Return the gradients of the values and the weights, and if `sparse`, the touched rows."""
    cdef Pool pool = read_pool(values, offsets, mode, weights, index, True)
    cdef ndarray given = read_grad(grad, &pool.result, pool.kind), target_rows = pool.index
    cdef ndarray grad_values, grad_weights = None, touched = None
    cdef Selection selection
    cdef Shape shape
    shape_with_rows(&shape, pool.values.shape[0], pool.values, 1)
    if read_flag(sparse, "sparse"):
        if index is None:
            raise ValueError("sparse=True needs an index; without one, every row has a gradient")
        selection = select_rows(pool.index, pool.job.batch.rows, shape.dims[0])
        touched, target_rows = unique_rows(&selection)
        shape.dims[0] = touched.shape[0]
    if weights is not None:
        grad_weights = np.empty_like(pool.weights)
    if pool.job.bags.mode == MAX:
        grad_values = scatter_maxima(pool, given, target_rows, &shape)
    elif index is None:
        grad_values = new_array(&shape, given.descr)
        spread(pool, given, grad_values, grad_weights)
    else:
        grad_values = scatter_sums(pool, given, target_rows, &shape)
        if weights is not None:
            spread(pool, given, None, grad_weights)
    return grad_values, grad_weights, touched


def sequence_softmax(values, str name, offsets, grad, bint differentiate):
    """Compute the softmax of `values`, or with `differentiate`, the gradient of a softmax.

    In that case `values` is the softmax's result, and `grad` is that result's gradient.
    """
    cdef ndarray source = as_rows(values, name), given = None
    cdef int kind = arithmetic_type(source, name)
    cdef Offsets bounds = read_offsets(offsets, source.shape[0], name)
    cdef Shape shape
    shape_with_rows(&shape, source.shape[0], source, 1)
    if differentiate:
        given = read_grad(grad, &shape, kind)
    source = as_type(source, kind)
    cdef ndarray out = new_array(&shape, source.descr)
    cdef Softmax job = Softmax(
        source=PyArray_BYTES(source), grad=data_of(given), out=PyArray_BYTES(out),
        width=row_width(source), offsets=bounds.batch.offsets,
    )
    kernels = kernels_for(kind)
    cdef void* python = release_gil_for(4 * nanoseconds_to_read(kernels, &bounds.batch, job.width))
    cdef Status status = pooling.softmax(kernels, &bounds.batch, job)
    take_gil(python)
    raise_for(status)
    return out
