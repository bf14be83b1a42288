# Takes the optimisers' steps, each in one pass over a parameter, its gradient and its state.

from libc.math cimport sqrt

from seqkern._base.prefetch cimport prefetch_row, rows_in_flight
from seqkern._simd.optim_table cimport ADAGRAD, ADAM, MOMENTUM, PLAIN, OptimKernels, Rule, Update
from seqkern._simd.reductions cimport elements_for
from seqkern._simd.vector cimport (
    VLEN,
    by_type,
    fma,
    load,
    load_first,
    real,
    splat,
    square_root,
    store,
    store_first,
    total,
    vec,
)

cdef enum:
    SUMS = 4  # independent running sums, to hide the latency of an addition

# An Update's numbers, as vectors.
cdef struct Rates:
    # The square root of grad_scale, applied twice: a vast gradient's own scale would underflow.
    vec scale_root
    vec descent  # -lr
    vec beta1
    vec rest1  # 1 - beta1
    vec beta2
    vec rest2
    vec eps
    vec weight_decay
    vec kept  # 1 - shrinkage


cdef inline double sum_squares(const char* data, Py_ssize_t count) noexcept nogil:
    cdef const real* numbers = <const real*>data
    cdef vec sums[SUMS]
    cdef vec v
    cdef Py_ssize_t at = 0
    cdef int j
    for j in range(SUMS):
        sums[j] = splat(0)
    while at + SUMS * VLEN <= count:
        for j in range(SUMS):
            v = load(numbers + at + j * VLEN)
            sums[j] = fma(v, v, sums[j])
        at += SUMS * VLEN
    while at < count:
        v = load_first(numbers + at, elements_for(count - at))
        sums[0] = fma(v, v, sums[0])
        at += VLEN
    return total((sums[0] + sums[1]) + (sums[2] + sums[3]))


cdef inline vec read(const char* array, Py_ssize_t at, int count) noexcept nogil:
    """Load `count` elements, or a whole vector if `count` is 0."""
    return load_first(<const real*>array + at, count) if count else load(<const real*>array + at)


cdef inline void write(char* array, Py_ssize_t at, int count, vec v) noexcept nogil:
    """Store `count` elements, or a whole vector if `count` is 0."""
    if count:
        store_first(<real*>array + at, v, count)
    else:
        store(<real*>array + at, v)


cdef inline void update_vector(
    Rule rule, Update u, Rates r, Py_ssize_t at, Py_ssize_t grad_at, int count
) noexcept nogil:
    """Update `count` numbers of the parameter and its state, or a whole vector if that is 0."""
    cdef vec grad = r.scale_root * (r.scale_root * read(u.grad, grad_at, count))
    cdef vec param = read(u.param, at, count), squares = splat(0)
    if u.weight_decay:  # 0 times an infinite parameter would spoil the gradient
        grad = fma(r.weight_decay, param, grad)
    cdef vec direction = grad
    if rule == MOMENTUM:
        direction = fma(r.beta1, read(u.mean, at, count), grad)
    elif rule == ADAGRAD:
        squares = fma(grad, grad, read(u.squares, at, count))
    elif rule == ADAM:
        direction = fma(r.beta1, read(u.mean, at, count), r.rest1 * grad)
        squares = fma(r.beta2, read(u.squares, at, count), r.rest2 * grad * grad)
    if rule == MOMENTUM or rule == ADAM:
        write(u.mean, at, count, direction)
    if rule == ADAGRAD or rule == ADAM:
        write(u.squares, at, count, squares)
        direction = direction / (square_root(squares) + r.eps)
    write(u.param, at, count, fma(r.descent, direction, r.kept * param))


cdef inline void update_run(
    Rule rule, Update u, Rates r, Py_ssize_t at, Py_ssize_t grad_at, Py_ssize_t count
) noexcept nogil:
    """Update `count` adjacent numbers from `at` on, whose gradients begin at `grad_at`."""
    cdef Py_ssize_t done = 0
    while done + VLEN <= count:
        update_vector(rule, u, r, at + done, grad_at + done, 0)
        done += VLEN
    if done < count:
        update_vector(rule, u, r, at + done, grad_at + done, count - done)


cdef inline void update_rows(
    Rule rule, Update u, Rates r, Py_ssize_t first, Py_ssize_t stop
) noexcept nogil:
    """Apply rows [first, stop) of the gradient, prefetching the rows that are listed next."""
    cdef Py_ssize_t size = u.width * sizeof(real), ahead = rows_in_flight(size), k, place
    if not u.rows:
        update_run(rule, u, r, first, first, stop - first)
        return
    for k in range(first, stop):
        place = u.rows[min(k + ahead, u.count - 1)] * size
        prefetch_row(u.param + place, size)
        if rule == MOMENTUM or rule == ADAM:
            prefetch_row(u.mean + place, size)
        if rule == ADAGRAD or rule == ADAM:
            prefetch_row(u.squares + place, size)
        update_run(rule, u, r, u.rows[k] * u.width, k * u.width, u.width)


cdef inline void update(const Update* u, Py_ssize_t first, Py_ssize_t stop) noexcept nogil:
    cdef Rates r = Rates(
        scale_root=splat(sqrt(u.grad_scale)), descent=splat(-u.lr), beta1=splat(u.beta1),
        rest1=splat(1 - u.beta1), beta2=splat(u.beta2), rest2=splat(1 - u.beta2),
        # An eps that rounded to 0 would make 0 / 0 of a zero gradient.
        eps=splat(max(u.eps, by_type(1.2e-38, 2.3e-308))),
        weight_decay=splat(u.weight_decay), kept=splat(1 - u.shrinkage),
    )
    if u.rule == PLAIN:
        update_rows(PLAIN, u[0], r, first, stop)
    elif u.rule == MOMENTUM:
        update_rows(MOMENTUM, u[0], r, first, stop)
    elif u.rule == ADAGRAD:
        update_rows(ADAGRAD, u[0], r, first, stop)
    else:
        update_rows(ADAM, u[0], r, first, stop)


cdef inline void list_kernels(OptimKernels* kernels) noexcept nogil:
    kernels.sum_squares = sum_squares
    kernels.update = update
