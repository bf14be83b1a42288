"""Checks and runs a linear-chain CRF's calls: decoding, marginals, the loss and its gradients."""

import numpy as np

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t
from numpy cimport PyArray_BYTES, ndarray

from seqkern._base.status cimport Status
from seqkern._bind.arguments cimport (
    KERNELS64,
    arithmetic_type,
    as_array,
    as_column,
    as_real,
    as_type,
    checked_copy,
    data_of,
    is_blank,
    kernels_for,
    own_copy,
    read_integers,
    release_gil_for,
    shape_of,
    take_gil,
)
from seqkern._bind.offsets cimport Offsets, read_offsets
from seqkern._bind.results cimport FLOAT64, INT64, new_matrix, new_vector, raise_for
from seqkern._engine.crf cimport chains
from seqkern._engine.crf.chains cimport BEST_PATH, SCALED_SUMS, Method, Problem
from seqkern._engine.crf.retry cimport solve_with_retries
from seqkern._simd.crf_table cimport Model

cnp.import_array()

cdef cnp.dtype BOOL = np.dtype(bool)


@cython.final
@cython.internal
cdef class Results:
    """The arrays for a Problem to fill, and the sequences' weights. Unwanted ones are None."""

    cdef ndarray weights, path, totals, marginals, transition_counts


cdef ndarray read_scores(ndarray given, str name, int kind, bint keep):
    """Convert scores to the float type `kind`. With `keep`, share no memory with the caller."""
    cdef ndarray scores = as_real(given, name, kind)
    return own_copy(scores, given) if keep else scores


cdef ndarray read_edge(value, str name, ndarray transitions, bint keep):
    """Check the `start` or `end` scores, which may be None."""
    if value is None:
        return None
    cdef ndarray given = as_array(value, name)
    if given.ndim != 1 or given.shape[0] != transitions.shape[0]:
        raise ValueError(f"{name} must have shape ({transitions.shape[0]},), a score for each tag, "
                         f"not {shape_of(given)}")
    return read_scores(given, name, cnp.PyArray_TYPE(transitions), keep)


@cython.final
cdef class TagScores:
    """Checked scores for a batch's tags. With `keep`, it has its own copy of them."""

    cdef ndarray emissions, transitions, start, end, labels
    cdef Offsets offsets

    def __cinit__(self, emissions, offsets, transitions, start, end, bint keep=False):
        cdef ndarray matrix = as_array(transitions, "transitions")
        cdef int kind = arithmetic_type(matrix, "transitions")
        if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or matrix.shape[0] == 0:
            raise ValueError("transitions must have shape (tags, tags) with at least one tag, "
                             f"not {shape_of(matrix)}")
        cdef ndarray rows = as_array(emissions, "emissions")
        if is_blank(rows):
            rows = rows.reshape(0, matrix.shape[0])
        if rows.ndim != 2 or rows.shape[1] != matrix.shape[0]:
            hint = "; unpad() makes a ragged batch of a padded one" if rows.ndim == 3 else ""
            raise ValueError(f"emissions must have shape (rows, {matrix.shape[0]}), a score for "
                             f"each tag of transitions, not {shape_of(rows)}{hint}")
        self.offsets = read_offsets(offsets, rows.shape[0], "emissions")
        self.transitions = read_scores(matrix, "transitions", kind, keep)
        self.start = read_edge(start, "start", self.transitions, keep)
        self.end = read_edge(end, "end", self.transitions, keep)
        self.emissions = read_scores(rows, "emissions", kind, keep)

    def with_labels(self, tags):
        """Check and copy the true tags, and return self."""
        cdef ndarray labels = as_column(read_integers(tags, "tags", IndexError), "tags", "rows")
        if labels.shape[0] != self.emissions.shape[0]:
            raise ValueError(f"tags has {labels.shape[0]} entries, "
                             f"but emissions has {self.emissions.shape[0]} rows")
        self.labels = checked_copy(labels, "tags", self.transitions.shape[0], "tags")
        return self

    cdef Problem problem(self, Method method, Results results):
        return Problem(
            kernels=kernels_for(cnp.PyArray_TYPE(self.transitions)), method=method,
            model=Model(tags=self.transitions.shape[0], transitions=PyArray_BYTES(self.transitions),
                        start=data_of(self.start), end=data_of(self.end)),
            batch=self.offsets.batch, emissions=PyArray_BYTES(self.emissions),
            labels=<int64_t*>data_of(self.labels),
            weights=data_of(results.weights), path=<int64_t*>data_of(results.path),
            totals=data_of(results.totals), marginals=data_of(results.marginals),
            transition_counts=<double*>data_of(results.transition_counts), lost=NULL, lost_count=0,
        )

    cdef int solve(self, Method method, Results results) except -1:
        cdef ndarray lost = new_vector(self.offsets.batch.sequences, BOOL)
        cdef Problem problem = self.problem(method, results)
        problem.lost = <uint8_t*>PyArray_BYTES(lost)
        cdef void* python = release_gil_for(chains.estimate_nanoseconds(&problem))
        cdef Status status = solve_with_retries(&problem, KERNELS64)
        take_gil(python)
        return raise_for(status)

    cdef ndarray new_totals(self):
        return new_vector(self.offsets.batch.sequences, self.emissions.descr)

    cdef ndarray new_rows(self):
        return new_matrix(self.emissions.shape[0], self.emissions.shape[1], self.emissions.descr)

    def decode(self):
        cdef Results results = Results.__new__(Results)
        results.path, results.totals = new_vector(self.emissions.shape[0], INT64), self.new_totals()
        self.solve(BEST_PATH, results)
        return results.path, results.totals

    def marginals(self):
        cdef Results results = Results.__new__(Results)
        results.marginals = self.new_rows()
        self.solve(SCALED_SUMS, results)
        return results.marginals

    def loss(self):
        cdef Results results = Results.__new__(Results)
        results.totals = self.new_totals()
        self.solve(SCALED_SUMS, results)
        return results.totals

    cdef ndarray read_grad(self, grad):
        """Check the gradient of the losses, and return it as one weight for each sequence."""
        cdef ndarray given = as_real(as_array(grad, "grad"), "grad", self.emissions.descr.type_num)
        cdef Py_ssize_t count = self.offsets.batch.sequences
        if given.ndim == 0:
            return np.full(count, given)
        if as_column(given, "grad", str(count)).shape[0] != count:
            raise ValueError(f"grad must be a scalar or have shape ({count},), "
                             f"not {shape_of(given)}")
        return given

    def gradients(self, grad):
        """Return the gradients of the emissions, the transitions, the start and the end."""
        if self.labels is None:
            raise ValueError("gradients need tags")
        cdef Py_ssize_t tags = self.transitions.shape[0]
        cdef Results results = Results.__new__(Results)
        results.weights = None if grad is None else self.read_grad(grad)
        # Rows for the transitions, then the start and the end.
        cdef ndarray sums = np.zeros((tags + 2, tags), FLOAT64)
        results.marginals, results.transition_counts = self.new_rows(), sums[:tags]
        self.solve(SCALED_SUMS, results)
        cdef Problem problem = self.problem(SCALED_SUMS, results)
        cdef double* start = problem.transition_counts + tags * tags
        cdef void* python = release_gil_for(2.0 * problem.batch.rows)
        chains.finish_gradients(&problem, start, start + tags)
        take_gil(python)
        sums = as_type(sums, cnp.PyArray_TYPE(self.emissions))
        return (results.marginals, sums[:tags].copy(),
                None if self.start is None else sums[tags].copy(),
                None if self.end is None else sums[tags + 1].copy())
