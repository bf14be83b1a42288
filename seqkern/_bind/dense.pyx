"""Checks and prepares a dense layer's weights, and runs it forward and backward."""

import numpy as np

cimport cython
cimport numpy as cnp
from numpy cimport NPY_FLOAT32, PyArray_BYTES

from seqkern._bind.arguments import ACTIVATIONS, PRECISIONS

from seqkern._base.status cimport Status
from seqkern._bind.arguments cimport (
    arithmetic_type,
    as_array,
    as_real,
    as_type,
    callers_array,
    data_of,
    frozen_copy,
    is_blank,
    kernels_for,
    own_copy,
    read_activation,
    read_precision,
    release_gil_for,
    shape_of,
    take_gil,
)
from seqkern._bind.results cimport (
    as_tuple,
    check_apart,
    dtype_for,
    extend,
    new_array,
    new_matrix,
    output,
    raise_for,
    read_gradient,
)
from seqkern._engine.linear.dense cimport (
    DenseProduct,
    dense_nanoseconds,
    dense_product,
    prepare_dense,
    release_dense,
    run_dense,
)
from seqkern._engine.linear.dense_backward cimport DenseBackward, run_dense_backward
from seqkern._engine.linear.integers cimport repay, rows_taken
from seqkern._simd.cell_table cimport IDENTITY, Activation
from seqkern._simd.table cimport FULL, Precision, Strided

cnp.import_array()

# Products that do up to this share of a model's work may stay in int16, for under 5% more time.
cdef double MINOR_SHARE = 0.06


def integers_repay(Py_ssize_t depth, Py_ssize_t columns):
    """True if a matrix of that size is multiplied in integers, where those are asked for."""
    return repay(depth, columns)


def served_precision(precision):
    """Give the format that this target uses when asked for a precision: itself, or a finer one."""
    return PRECISIONS[kernels_for(NPY_FLOAT32).served[read_precision(precision)]]


def minor_products(list work, double other_work):
    """Find the smallest products, which together do too little of a model's work to need int8."""
    allowed, found = MINOR_SHARE * (sum(work) + other_work), set()
    for size, index in sorted([(size, index) for index, size in enumerate(work)]):
        allowed -= size
        if allowed >= 0:
            found.add(index)
    return found


cdef tuple count_rows(const Matrix* matrix):
    """Give the format that a matrix's rows try first, and how many each format has taken."""
    cdef int precision
    if matrix.precision == FULL:
        return PRECISIONS[FULL], {}
    return PRECISIONS[matrix.precision], {
        PRECISIONS[precision]: rows_taken(matrix.formats, <Precision>precision)
        for precision in range(matrix.formats.coarsest, FULL - 1, -1)
    }


cdef Py_ssize_t rows_of(const Shape* shape) noexcept:
    return cnp.PyArray_MultiplyList(<cnp.npy_intp*>shape.dims, shape.ndim - 1)


@cython.final
cdef class BoundDense:
    """A prepared dense layer. Unless it `borrows` its weights, it has its own copy of them."""

    def __cinit__(self, weight, bias, activation, precision, bint borrows=False):
        cdef ndarray w = as_array(weight, "weight")
        cdef ndarray b = None if bias is None else as_array(bias, "bias")
        cdef int kind = arithmetic_type(w, "weight")
        cdef Activation function = <Activation>read_activation(activation, "activation", False)
        cdef Precision chosen = <Precision>read_precision(precision)
        if w.ndim != 2 or w.shape[0] == 0:
            raise ValueError(f"weight must have shape (out, in) with out >= 1, not {shape_of(w)}")
        if b is not None and shape_of(b) != (w.shape[0],):
            raise ValueError(f"bias must have shape ({w.shape[0]},), not {shape_of(b)}")
        if not borrows:
            w = frozen_copy(w, "weight", kind)
            b = None if b is None else frozen_copy(b, "bias", kind)
        self.weights, self.kind = (w, b), kind if chosen == FULL else NPY_FLOAT32
        self.activation, self.precision = ACTIVATIONS[function], PRECISIONS[chosen]
        w, b = as_type(w, self.kind), None if b is None else as_type(b, self.kind)
        cdef Py_ssize_t outputs = w.shape[0], inputs = w.shape[1], size = cnp.PyArray_ITEMSIZE(w)
        cdef Strided rows = Strided(data=data_of(w), depth_stride=size, column_stride=inputs * size)
        cdef const char* added = data_of(b)
        cdef void* python = release_gil_for(inputs * outputs / 4.0)
        cdef bint prepared = prepare_dense(
            &self.layer, kernels_for(self.kind), rows, inputs, outputs, added, chosen
        )
        take_gil(python)
        if not prepared:
            raise MemoryError("no memory for the prepared weights")
        self.layer.activation, self.kept = function, w

    def __dealloc__(self):
        release_dense(&self.layer)

    @property
    def dtype(self):
        return dtype_for(self.kind)

    def count_rows(self):
        return count_rows(&self.layer.matrix)

    cdef ndarray read_x(self, ndarray given, Shape* result):
        """Check and convert x, and set `result` to the shape of y.

        Other code may reshape x at any time after, so count its rows from `result`.
        """
        cdef Py_ssize_t inputs = self.layer.matrix.depth
        cdef ndarray x = as_real(given, "x", self.kind)
        if is_blank(x) and inputs:
            x = new_matrix(0, inputs, dtype_for(self.kind))
        if x.ndim == 0 or x.shape[x.ndim - 1] != inputs:
            raise ValueError(f"x must have shape (..., {inputs}), not {shape_of(x)}")
        result.ndim = 0
        extend(result, x.shape, x.ndim)
        result.dims[x.ndim - 1] = self.layer.matrix.width
        return x

    cdef int execute(self, ndarray x, ndarray y, Py_ssize_t rows) except -1:
        cdef DenseProduct product = dense_product(
            &self.layer, PyArray_BYTES(x), rows, PyArray_BYTES(y), True
        )
        cdef void* python = release_gil_for(dense_nanoseconds(product.matrix, rows))
        cdef Status status = run_dense(&product)
        take_gil(python)
        return raise_for(status)

    def run(self, x, out):
        cdef Shape shape
        cdef ndarray given = callers_array(x, "x")
        cdef ndarray rows = self.read_x(given, &shape)
        cdef ndarray y = output(out, &shape, dtype_for(self.kind))
        if out is not None:
            check_apart(y, "out", given, "x")
        self.execute(rows, y, rows_of(&shape))
        return y if out is None else out

    def record(self, x):
        """Run the layer, and return y and the tape for its backward pass."""
        if self.precision != "full":
            raise ValueError(
                f"vjp needs precision 'full', not {self.precision!r}; train with_precision('full')"
            )
        cdef DenseTape tape = DenseTape.__new__(DenseTape)
        cdef ndarray given = as_array(x, "x")
        # The caller may refill x, and y too, before the backward pass.
        tape.dense, tape.x = self, own_copy(self.read_x(given, &tape.shape), given)
        cdef ndarray y = new_array(&tape.shape, dtype_for(self.kind))
        self.execute(tape.x, y, rows_of(&tape.shape))
        tape.y = None if self.layer.activation == IDENTITY else y.copy()
        return y, tape


@cython.final
cdef class DenseTape:
    """Keeps what a dense layer's backward pass needs."""

    cdef BoundDense dense
    cdef ndarray x, y
    cdef Shape shape  # of y

    def backward(self, grad):
        cdef BoundDense dense = self.dense
        cdef ndarray grad_y = read_gradient(grad, "grad", &self.shape, dense.kind)
        if grad_y is None:
            raise TypeError(f"grad must be an array of shape {as_tuple(&self.shape)}, not None")
        cdef tuple found = tuple([
            None if each is None else np.empty(each.shape, dense.dtype)
            for each in (self.x, *dense.weights)
        ])
        cdef DenseBackward run = DenseBackward(
            kernels=kernels_for(dense.kind), rows=rows_of(&self.shape),
            inputs=dense.layer.matrix.depth, outputs=dense.layer.matrix.width,
            activation=dense.layer.activation, weight=data_of(dense.weights[0]), x=data_of(self.x),
            y=data_of(self.y), grad_y=data_of(grad_y), grad_x=data_of(found[0]),
            grad_weight=data_of(found[1]), grad_bias=data_of(found[2]),
        )
        cdef void* python = release_gil_for(2 * dense_nanoseconds(&dense.layer.matrix, run.rows))
        cdef Status status = run_dense_backward(&run)
        take_gil(python)
        raise_for(status)
        return found
