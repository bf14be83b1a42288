"""Binds an optimiser's step, which checks every gradient before it writes anything."""

import numpy as np

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY, isnan, pow, sqrt
from libc.stdint cimport int64_t
from libc.stdlib cimport qsort
from numpy cimport PyArray_BYTES, ndarray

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
from seqkern._bind.indexing cimport plain_scatter, scatter_into_zeros, select_rows, unique_rows
from seqkern._bind.offsets cimport shape_with_rows
from seqkern._bind.results cimport (
    FLOAT64,
    INT64,
    Shape,
    as_real_target,
    as_tuple,
    extend,
    has_shape,
    new_vector,
    row_width,
)
from seqkern._engine cimport optim
from seqkern._engine.optim cimport Part, Step
from seqkern._engine.ragged.indices cimport Selection
from seqkern._simd.optim_table cimport ADAGRAD, ADAM, MOMENTUM, PLAIN, Rule, Update

cnp.import_array()

cdef dict RULES = {"plain": PLAIN, "momentum": MOMENTUM, "adagrad": ADAGRAD, "adam": ADAM}
# What PyTorch's clip_grad_norm_ adds to the norm that it divides by.
cdef double NORM_EPS = 1e-6

# The memory of a parameter, or of a gradient.
cdef struct Span:
    const char* start
    const char* stop
    Py_ssize_t number
    bint written


cdef int compare_spans(const void* a, const void* b) noexcept nogil:
    cdef const char* first = (<const Span*>a).start
    cdef const char* second = (<const Span*>b).start
    return (first > second) - (first < second)


cdef str name_of(const Span* span):
    return f"{'params' if span.written else 'grads'}[{span.number}]"


cdef int check_disjoint(list params, list grads) except -1:
    """Refuse a parameter that shares memory with another, or with a gradient."""
    cdef ndarray room = new_vector((len(params) + len(grads)) * sizeof(Span) // 8, INT64), array
    cdef Span* spans = <Span*>PyArray_BYTES(room)
    cdef Py_ssize_t count = 0, i
    for arrays in (params, grads):
        for i, array in enumerate(arrays):
            if array is not None and cnp.PyArray_SIZE(array):
                spans[count] = Span(start=PyArray_BYTES(array), number=i, written=arrays is params,
                                    stop=PyArray_BYTES(array) + cnp.PyArray_NBYTES(array))
                count += 1
    qsort(spans, count, sizeof(Span), compare_spans)
    cdef const Span* furthest = spans
    for i in range(1, count):
        if spans[i].start < furthest.stop and (spans[i].written or furthest.written):
            raise ValueError(f"{name_of(&spans[i])} overlaps {name_of(furthest)}")
        if spans[i].stop > furthest.stop:
            furthest = &spans[i]
    return 0


cdef list read_params(list params):
    """Check that the parameters can be updated in place, and return private views of them."""
    cdef list views = [as_real_target(param, f"params[{i}]") for i, param in enumerate(params)]
    check_disjoint(views, [])
    return views


def read_setting(value, str name, double stop=INFINITY, bint positive=False):
    """Read a number in [0, stop), or in (0, stop) if `positive`."""
    cdef double number = read_number(value, name)
    if not 0 <= number < stop or positive and number == 0:
        raise ValueError(f"{name} must be in {'(' if positive else '['}0, {stop:g}), not {value}")
    return number


@cython.final
@cython.internal
cdef class Gradient:
    """One parameter's checked gradient. If it has `rows`, they all differ."""

    cdef ndarray given, values, rows
    cdef str name

    cdef int read_values(self, value, const Shape* shape, int kind) except -1:
        self.given = self.values = as_array(value, self.name)
        if not has_shape(self.given, shape) and not (is_blank(self.given) and shape.ndim
                                                     and shape.dims[0] == 0):
            raise ValueError(f"{self.name} must have shape {as_tuple(shape)}, "
                             f"not {shape_of(self.given)}")
        if not is_ready(self.given, kind):
            arithmetic_type(self.given, self.name)
            with np.errstate(over="ignore"):  # refuse_not_finite() says more than the warning
                self.values = as_type(self.given, kind)
        return 0

    cdef int read_sparse(self, sparse, ndarray param, bint to_dense) except -1:
        """Read a SparseRows, and add up its repeated rows. With `to_dense`, make it dense."""
        if param.ndim == 0:
            raise ValueError(f"{self.name} has rows, but its parameter is a scalar")
        name, self.name = f"{self.name}.rows", f"{self.name}.values"
        column = as_column(read_integers(sparse.rows, name, IndexError), name, "K")
        cdef ndarray rows = checked_copy(column, name, param.shape[0], "rows")
        cdef Py_ssize_t count = rows.shape[0]
        cdef Shape shape
        shape_with_rows(&shape, count, param, 1)
        self.read_values(sparse.values, &shape, cnp.PyArray_TYPE(param))
        if not to_dense and rises_strictly(int64_data(rows), count):
            self.rows = rows
            return 0
        cdef Selection selection = select_rows(rows, count, param.shape[0])
        if not to_dense:
            self.rows, ranks = unique_rows(&selection)
            selection = select_rows(ranks, count, self.rows.shape[0])
        shape.dims[0] = selection.rows
        self.values = scatter_into_zeros(
            &shape, plain_scatter(selection, row_width(param), self.values)
        )
        return 0

    cdef int refuse_not_finite(self) except -1:
        """Raise if a number is not finite, as given or once converted and summed."""
        if np.isfinite(self.values).all():
            return 0
        finite = np.isfinite(self.given)
        if not finite.all():
            raise ValueError(f"{entry(self.given, self.name, finite.argmin())} is not finite")
        raise ValueError(f"{self.name} is not finite as {self.values.dtype}: it is too large")


cdef bint rises_strictly(const int64_t* rows, Py_ssize_t count) noexcept:
    cdef Py_ssize_t i
    for i in range(1, count):
        if rows[i] <= rows[i - 1]:
            return False
    return True


cdef Gradient new_gradient(value, str name, ndarray param, Rule rule, sparse_type):
    cdef Gradient gradient = Gradient.__new__(Gradient)
    cdef Shape shape
    gradient.name = name
    if isinstance(value, sparse_type):
        # Momentum keeps every row moving, whether or not it has a gradient.
        gradient.read_sparse(value, param, rule == MOMENTUM)
    else:
        shape.ndim = 0
        extend(&shape, param.shape, param.ndim)
        gradient.read_values(value, &shape, cnp.PyArray_TYPE(param))
    return gradient


@cython.final
cdef class Stepper:
    """A rule, with the parameters that it updates and the arrays that it keeps for them."""

    cdef Rule rule
    cdef list params, names
    cdef readonly tuple means, squares
    cdef readonly ndarray steps
    cdef object sparse_type

    def __cinit__(self, str rule, list params, sparse_type):
        self.rule, self.params, self.sparse_type = RULES[rule], read_params(params), sparse_type
        self.names = [f"grads[{i}]" for i in range(len(self.params))]
        self.means = self.zeros() if self.rule == MOMENTUM or self.rule == ADAM else ()
        self.squares = self.zeros() if self.rule == ADAGRAD or self.rule == ADAM else ()
        self.steps = np.zeros(len(self.params), np.int64)

    cdef tuple zeros(self):
        return tuple([np.zeros(param.shape, param.dtype) for param in self.params])

    cdef Part part_for(self, Py_ssize_t i, Gradient gradient, Update update):
        """Describe the update of parameter i. `update` has the settings that all share."""
        cdef ndarray param = self.params[i]
        cdef double step = int64_data(self.steps)[i] + 1.0, correction
        update.param, update.grad = PyArray_BYTES(param), PyArray_BYTES(gradient.values)
        update.mean = data_of(self.means[i] if self.means else None)
        update.squares = data_of(self.squares[i] if self.squares else None)
        update.rows = <int64_t*>data_of(gradient.rows)
        update.count = gradient.rows.shape[0] if update.rows else cnp.PyArray_SIZE(param)
        update.width = row_width(param) if update.rows else 1
        if self.rule == ADAM:
            correction = sqrt(1 - pow(update.beta2, step))
            update.lr *= correction / (1 - pow(update.beta1, step))
            # Adam adds eps after correcting the bias, and SparseAdam before.
            update.eps *= 1 if update.rows else correction
        return Part(kernels=kernels_for(cnp.PyArray_TYPE(param)), update=update, first_block=0)

    def step(
        self, list grads, double max_norm, double lr, double beta1, double beta2, double eps,
        double weight_decay, bint is_decoupled,
    ):
        """Update the parameters, and return the norm of the gradients before clipping."""
        if len(grads) != len(self.params):
            raise ValueError(f"grads has {len(grads)} entries, but params has {len(self.params)}; "
                             "give None for a parameter without a gradient")
        cdef list gradients = [
            None if grad is None else new_gradient(grad, name, param, self.rule, self.sparse_type)
            for grad, name, param in zip(grads, self.names, self.params)
        ]
        cdef Gradient gradient
        check_disjoint(self.params, [None if gradient is None else gradient.values
                                     for gradient in gradients])
        cdef ndarray room = new_vector(len(gradients) * sizeof(Part) // 8 + 1, INT64)
        cdef Step step = Step(parts=<Part*>PyArray_BYTES(room), count=0, blocks=0, nanoseconds=0)
        cdef Update shared
        shared.rule, shared.lr, shared.eps = self.rule, lr, eps
        shared.beta1, shared.beta2 = beta1, beta2
        shared.weight_decay = 0 if is_decoupled else weight_decay
        shared.shrinkage = lr * weight_decay if is_decoupled else 0
        cdef Py_ssize_t i
        for i, gradient in enumerate(gradients):
            if gradient is not None:
                step.parts[step.count] = self.part_for(i, gradient, shared)
                step.count += 1
        optim.count_blocks(&step)
        cdef ndarray block_norms = new_vector(step.blocks, FLOAT64)
        cdef double* norms = <double*>PyArray_BYTES(block_norms)
        cdef void* python = release_gil_for(step.nanoseconds)
        cdef double norm = optim.gradient_norm(&step, norms)
        if not isnan(norm):
            for i in range(step.count):
                step.parts[i].update.grad_scale = min(1.0, max_norm / (norm + NORM_EPS))
            optim.update(&step)
        take_gil(python)
        if isnan(norm):
            for gradient in filter(None, gradients):
                gradient.refuse_not_finite()
            raise ValueError("grads changed during the step")
        for i, gradient in enumerate(gradients):
            int64_data(self.steps)[i] += gradient is not None
        return norm
