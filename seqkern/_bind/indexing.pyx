"""Binds the gathers, their gradients, and scatter_add."""

import sys

import numpy as np

cimport cython
cimport numpy as cnp
from libc.stdint cimport INT64_MAX, int64_t
from numpy cimport NPY_INT64, PyArray_BYTES, npy_intp

from seqkern._base.status cimport Status
from seqkern._bind.arguments cimport (
    KERNELS32,
    arithmetic_type,
    as_array,
    as_column,
    as_integers,
    as_plain,
    as_type,
    entry,
    indices_of,
    int64_data,
    is_blank,
    is_native,
    is_ready,
    kernels_for,
    native_dtype,
    read_axis,
    read_flag,
    read_integers,
    read_number,
    release_gil_for,
    shape_of,
    take_gil,
)
from seqkern._bind.results cimport (
    FLOAT32,
    FLOAT64,
    FRESH_BYTES,
    INT64,
    append,
    as_real_target,
    as_tuple,
    check_apart,
    extend,
    has_shape,
    new_array,
    new_vector,
    new_zeros_if_free,
    output,
    raise_for,
    read_as_target,
)
from seqkern._engine.ragged cimport scatter, zeros
from seqkern._engine.ragged.gather cimport Gather, gather_rows
from seqkern._engine.ragged.indices cimport (
    ROW_BUFFER,
    Indices,
    first_unresolvable,
    resolve,
    resolve_all,
)
from seqkern._engine.ragged.unique cimport Marks, mark_rows, rank_rows, rank_sorted

cnp.import_array()

# A bitmap of the table finds the unique rows fastest, while it is small beside the indices.
cdef Py_ssize_t MOST_ROWS_PER_INDEX = 256
# With this many bytes of table per update or fewer, most pages will be used. Writing to them in
# order is then faster than faulting them in at random.
cdef Py_ssize_t BYTES_PER_UPDATE = 65536
# Threads share a sum of wider rows than this, so they need one fixed copy of the indices.
cdef Py_ssize_t NARROW_ROW_BYTES = 16
# The largest result of take_few(). Beside the copy of a larger one, a call's overhead is small.
cdef double FEW_BYTES = 65536


@cython.final
@cython.freelist(4)
@cython.no_gc
cdef class Lookup:
    """Indices into the axes [axis, axis + depth) of a table.

    A loop that fills a new array may read the caller's indices, once each; call check() after it.
    Any other loop needs make_private() before it.
    """

    cdef ndarray given, index, rows
    cdef Shape table, result
    cdef int axis
    cdef Selection selection
    cdef int64_t failures
    cdef Py_ssize_t blocks, width  # the products of the sizes before and after those axes

    cdef int finish(self, int axis, int depth, int index_axes) except -1:
        """Work out the selection and the shape of the result.

        The first `index_axes` axes of the index take the place of the table's indexed axes.
        """
        cdef npy_intp* dims = self.table.dims
        cdef int after = axis + depth
        self.axis = axis
        self.blocks = product(dims, axis)
        self.width = product(dims + after, self.table.ndim - after)
        self.selection = Selection(
            indices=indices_of(self.index), count=product(self.index.shape, index_axes),
            depth=depth, sizes=<Py_ssize_t*>dims + axis, rows=product(dims + axis, depth),
            failures=&self.failures, kernels=KERNELS32,
        )
        extend(&self.result, dims, axis)
        extend(&self.result, self.index.shape, index_axes)
        extend(&self.result, dims + after, self.table.ndim - after)
        # Many blocks would each check the indices again, and an empty result would check none.
        if self.blocks != 1 or self.width == 0 or self.selection.rows == 0:
            self.make_private()
        return 0

    cdef int make_private(self) except -1:
        """Replace the caller's indices by checked row numbers that only we hold."""
        if self.rows is None:
            self.rows = row_numbers(&self.selection)
            self.check()
            self.selection = select_rows(self.rows, self.selection.count, self.selection.rows)
        return 0

    cdef int check(self) except -1:
        """Raise if a loop has met an index that is out of range."""
        if not self.failures:
            return 0
        cdef Py_ssize_t position = first_unresolvable(&self.selection), axis
        if position < 0:
            raise IndexError("index was out of range, and another thread has changed it since")
        axis = self.axis + position % self.selection.depth
        raise IndexError(f"{entry(self.index, 'index', position)} is out of range "
                         f"for axis {axis} of size {self.table.dims[axis]}")


cdef Py_ssize_t product(const npy_intp* dims, int count) noexcept:
    cdef size_t result = 1
    cdef int i
    for i in range(count):
        result *= dims[i]
    return result


cdef Selection select_rows(ndarray rows, Py_ssize_t count, Py_ssize_t table_rows) noexcept:
    """Make a selection of private int64 row numbers that are known to be in range."""
    return Selection(indices=indices_of(rows), count=count, depth=1, sizes=NULL, rows=table_rows,
                     failures=NULL, kernels=NULL)


cdef inline void* release_gil_for_rows(Py_ssize_t rows, Py_ssize_t size) noexcept:
    """Release the GIL if moving that many listed rows, of `size` bytes in all, repays it."""
    return release_gil_for(rows + size / 16.0)


cdef ndarray row_numbers(const Selection* selection):
    cdef ndarray numbers = new_vector(selection.count, INT64)
    cdef int64_t* data = int64_data(numbers)
    cdef void* python = release_gil_for(selection.count * selection.depth / 2.0)
    resolve_all(selection, data)
    take_gil(python)
    return numbers


cdef Lookup new_lookup(index, const npy_intp* dims, int ndim):
    cdef Lookup lookup = Lookup.__new__(Lookup)
    extend(&lookup.table, dims, ndim)
    lookup.given = as_array(index, "index", IndexError)
    lookup.index = as_integers(lookup.given, "index", IndexError)
    return lookup


cdef Lookup along_axis(index, const npy_intp* dims, int ndim, axis):
    cdef Lookup lookup = new_lookup(index, dims, ndim)
    cdef int number = read_axis(axis, ndim)
    lookup.index = as_column(lookup.index, "index", "K",
                             "; pass index.ravel(), and reshape the result or the updates")
    lookup.finish(number, 1, 1)
    return lookup


cdef Lookup along_leading_axes(index, const npy_intp* dims, int ndim):
    cdef Lookup lookup = new_lookup(index, dims, ndim)
    cdef int last = lookup.index.ndim - 1
    if is_blank(lookup.given) and not cnp.PyArray_ISINTEGER(lookup.given):
        raise ValueError("index is an empty list, which does not say how many axes it indexes; "
                         "give an integer array of shape (0, K)")
    if last < 0 or lookup.index.shape[last] > ndim:
        raise ValueError(f"index must have shape (..., K) with K <= {ndim}, "
                         f"not {shape_of(lookup.index)}")
    lookup.finish(0, lookup.index.shape[last], last)
    return lookup


cdef bint merge_axes(ndarray array, int first, int stop, Py_ssize_t* stride) noexcept:
    """True if one stride steps through the axes [first, stop) in order. It is put in `stride`."""
    cdef Py_ssize_t covered = 1
    cdef int axis
    stride[0] = 0
    for axis in range(stop - 1, first - 1, -1):
        if covered == 1:
            stride[0] = array.strides[axis]
        elif array.shape[axis] > 1 and array.strides[axis] != stride[0] * covered:
            return False
        covered *= array.shape[axis]
    return True


cdef bint read_in_place(Gather* job, ndarray x, int axis, int after) noexcept:
    """Point the job at x, whose axes [axis, after) are indexed.

    Return False unless one stride each describes those axes, the ones before and the ones after.
    """
    job.source = PyArray_BYTES(x)
    return (merge_axes(x, 0, axis, &job.block_stride)
            and merge_axes(x, axis, after, &job.row_stride)
            and merge_axes(x, after, x.ndim, &job.item_stride))


cdef object take(ndarray x, Lookup lookup, int depth, out):
    """Gather from x by the engine, or by NumPy if the engine cannot read x where it lies."""
    cdef ndarray target = output(out, &lookup.result, native_dtype(x))
    if out is not None:
        check_apart(target, "out", x, "x")
        check_apart(target, "out", lookup.given, "index")
    cdef Py_ssize_t size = cnp.PyArray_NBYTES(target)
    cdef int after = lookup.axis + depth
    cdef void* python
    if out is not None or size == 0:
        lookup.make_private()
    if size > cnp.PyArray_NBYTES(x):  # so repacking the table costs less than the gather
        x = as_plain(x)
    cdef Gather job = Gather(
        selection=lookup.selection, blocks=lookup.blocks, width=lookup.width,
        itemsize=cnp.PyArray_ITEMSIZE(x), source=NULL, block_stride=0, row_stride=0, item_stride=0,
        target=PyArray_BYTES(target),
    )
    if size == 0:
        pass
    elif is_native(x) and read_in_place(&job, x, lookup.axis, after):
        python = release_gil_for_rows(job.blocks * job.selection.count, size)
        gather_rows(&job)
        take_gil(python)
        lookup.check()
    else:
        lookup.make_private()
        if depth:
            columns = np.unravel_index(lookup.rows, shape_of(x)[lookup.axis:after])
            x = x[(*[slice(None)] * lookup.axis, *columns)].reshape(shape_of(target))
        target[...] = x
    return target if out is None else out


cdef ndarray take_few(ndarray x, ndarray index, Py_ssize_t axis):
    """Do a short gather of plain arrays in half the time. Return None for any other, or a bad one.

    No Python runs and the GIL is kept, so the arrays cannot change and need no private views.
    """
    if not (0 <= axis < x.ndim and index.ndim == 1 and 0 < index.shape[0] <= ROW_BUFFER
            and (is_ready(index, NPY_INT64) or is_ready(index, cnp.NPY_INT32))
            and cnp.PyArray_ISNUMBER(x) and is_native(x) and cnp.PyArray_SIZE(x)):
        return None
    cdef Gather job
    cdef Shape shape
    cdef int64_t rows[ROW_BUFFER]
    cdef int64_t failures = 0
    job.selection = Selection(indices=indices_of(index), count=index.shape[0], depth=1, sizes=NULL,
                              rows=x.shape[axis], failures=&failures, kernels=KERNELS32)
    job.blocks, job.width = product(x.shape, axis), product(x.shape + axis + 1, x.ndim - axis - 1)
    job.itemsize = cnp.PyArray_ITEMSIZE(x)
    if (<double>job.blocks * index.shape[0] * job.width * job.itemsize > FEW_BYTES
            or not read_in_place(&job, x, axis, axis + 1)
            or not resolve(&job.selection, 0, index.shape[0], rows)):
        return None
    job.selection.indices, job.selection.failures = Indices(data=&rows[0], wide=True), NULL
    shape.ndim = 0
    extend(&shape, x.shape, x.ndim)
    shape.dims[axis] = index.shape[0]
    cdef ndarray target = new_array(&shape, x.descr)
    job.target = PyArray_BYTES(target)
    gather_rows(&job)
    return target


def gather(x, index, axis, out):
    cdef ndarray few
    if out is None and cnp.PyArray_CheckExact(x) and cnp.PyArray_CheckExact(index):
        if type(axis) is int and (axis == 0 or 0 < axis < cnp.PyArray_NDIM(x)):
            if (few := take_few(x, index, axis)) is not None:
                return few
    cdef ndarray table = as_array(x, "x")
    return take(table, along_axis(index, table.shape, table.ndim, axis), 1, out)


def gather_nd(x, index, out):
    cdef ndarray table = as_array(x, "x")
    cdef Lookup lookup = along_leading_axes(index, table.shape, table.ndim)
    return take(table, lookup, lookup.index.shape[lookup.index.ndim - 1], out)


cdef Scatter plain_scatter(Selection selection, Py_ssize_t width, ndarray source) noexcept:
    """Describe a scatter-add of one block and no factors, with its target still to be set."""
    return Scatter(kernels=kernels_for(cnp.PyArray_TYPE(source)), selection=selection, blocks=1,
                   width=width, target=NULL, source=PyArray_BYTES(source), source_rows=NULL,
                   factors=NULL, scale=1)


cdef int scatter_into(ndarray target, Scatter job) except -1:
    cdef Py_ssize_t rows = job.blocks * job.selection.count
    job.target = PyArray_BYTES(target)
    cdef void* python = release_gil_for_rows(rows, rows * job.width * job.kernels.itemsize)
    cdef Status status = scatter.scatter_add(&job)
    take_gil(python)
    return raise_for(status)


cdef ndarray scatter_into_zeros(const Shape* shape, Scatter job):
    cdef ndarray target = new_zeros_if_free(
        shape, FLOAT32 if job.kernels.itemsize == 4 else FLOAT64
    )
    cdef Py_ssize_t size = cnp.PyArray_NBYTES(target), rows = job.blocks * job.selection.count
    job.target = PyArray_BYTES(target)
    cdef void* python = release_gil_for_rows(rows, size + rows * job.width * job.kernels.itemsize)
    if size < FRESH_BYTES:
        zeros.clear(job.target, size)
    elif size // BYTES_PER_UPDATE <= rows:
        zeros.touch_pages(job.target, size)
    cdef Status status = scatter.scatter_add(&job)
    take_gil(python)
    raise_for(status)
    return target


cdef tuple unique_rows(const Selection* selection):
    """Return the sorted rows that a private selection names, and each entry's place among them."""
    if selection.rows // MOST_ROWS_PER_INDEX > selection.count:
        return unique_by_sorting(row_numbers(selection))
    cdef ndarray bitmap = np.zeros((selection.rows + 63) // 64 * 2, INT64)
    cdef Marks* marks = <Marks*>PyArray_BYTES(bitmap)
    cdef Py_ssize_t size = cnp.PyArray_NBYTES(bitmap)
    cdef void* python = release_gil_for_rows(selection.count, size)
    cdef Py_ssize_t count = mark_rows(selection, marks)
    take_gil(python)
    cdef ndarray unique = new_vector(count, INT64), ranks = new_vector(selection.count, INT64)
    cdef int64_t* unique_data = int64_data(unique)
    cdef int64_t* rank_data = int64_data(ranks)
    python = release_gil_for_rows(selection.count, size)
    rank_rows(selection, marks, unique_data, rank_data)
    take_gil(python)
    return unique, ranks


cdef tuple unique_by_sorting(ndarray rows):
    """Do unique_rows() by sorting, and overwrite `rows` with the places.

    np.unique would take 20 µs for even one row.
    """
    cdef ndarray order = as_type(rows.argsort(), NPY_INT64)
    cdef Py_ssize_t count = rank_sorted(int64_data(rows), int64_data(order), rows.shape[0])
    return order[:count].copy(), rows


cdef ndarray read_updates(ndarray updates, str name, Lookup lookup):
    if is_blank(updates) and product(lookup.result.dims, lookup.result.ndim) == 0:
        return updates
    if not has_shape(updates, &lookup.result):
        raise ValueError(f"{name} must have shape {as_tuple(&lookup.result)}, "
                         f"not {shape_of(updates)}")
    return updates


cdef int read_shape(Shape* shape, value) except -1:
    sizes = value
    if type(value) is not tuple or not all([type(size) is int for size in value]):
        sizes = read_integers(value, "shape", ValueError)
        sizes = sizes.reshape(-1).tolist() if sizes.ndim < 2 else None
    if sizes is None or not all([0 <= size <= INT64_MAX for size in sizes]):
        raise ValueError(f"shape must be a sequence of sizes, none negative, not {value!r}")
    shape.ndim = 0
    total = 1
    for size in sizes:
        append(shape, size)
        total *= size or 1
    if total > sys.maxsize:
        raise MemoryError(f"cannot index an array of shape {as_tuple(shape)}")
    return 0


cdef object gradient_of(grad, Lookup lookup, bint sparse):
    """Compute a gather's gradient: an array, or (rows, values) if `sparse`."""
    cdef ndarray updates = as_array(grad, "grad")
    updates = read_updates(as_type(updates, arithmetic_type(updates, "grad")), "grad", lookup)
    if sparse or lookup.width * cnp.PyArray_ITEMSIZE(updates) > NARROW_ROW_BYTES:
        lookup.make_private()
    cdef Scatter job = plain_scatter(lookup.selection, lookup.width, updates)
    job.blocks = lookup.blocks
    if not sparse:
        result = scatter_into_zeros(&lookup.table, job)
        lookup.check()
        return result
    rows, ranks = unique_rows(&lookup.selection)
    cdef Shape shape = lookup.table
    shape.dims[0] = len(rows)
    job.selection = select_rows(ranks, lookup.selection.count, len(rows))
    return rows, scatter_into_zeros(&shape, job)


def gather_grad(grad, index, shape, axis, sparse):
    cdef Shape table
    read_shape(&table, shape)
    cdef Lookup lookup = along_axis(index, table.dims, table.ndim, axis)
    if read_flag(sparse, "sparse") and lookup.axis != 0:
        raise ValueError(f"sparse=True needs axis 0, not axis {axis}")
    return gradient_of(grad, lookup, sparse)


def gather_nd_grad(grad, index, shape):
    cdef Shape table
    read_shape(&table, shape)
    return gradient_of(grad, along_leading_axes(index, table.dims, table.ndim), False)


def scatter_add(target, index, updates, axis, scale):
    cdef ndarray table = as_real_target(target, "target")
    cdef Lookup lookup = along_axis(index, table.shape, table.ndim, axis)
    check_apart(table, "target", lookup.given, "index")
    lookup.make_private()
    cdef ndarray source = read_as_target(updates, "updates", table, "target")
    cdef Scatter job = plain_scatter(
        lookup.selection, lookup.width, read_updates(source, "updates", lookup)
    )
    job.blocks, job.scale = lookup.blocks, read_number(scale, "scale")
    scatter_into(table, job)
