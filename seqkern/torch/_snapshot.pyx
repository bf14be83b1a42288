"""Holds a frozen layer's weights as they were last seen, prepared, and runs the kernels on them.

It is Cython because a step takes a few microseconds, which the same lines in Python would double.
"""

import sys
import threading

import torch

from seqkern._adapter_api import CELLS, BoundDense, prepare_borrowed, time_major_offsets
from seqkern.torch import _internals

cimport cython
cimport numpy as cnp
from numpy cimport ndarray

from seqkern.torch._arrays cimport as_array, as_tensor
from seqkern.torch._watch cimport Watch

cnp.import_array()

cdef object is_grad_enabled = torch.is_grad_enabled
cdef object is_profiling = _internals.is_profiling
cdef str PARAMETERS = _internals.PARAMETERS, FLAT_WEIGHTS = _internals.FLAT_WEIGHTS
cdef object NEW_AXIS = None


@cython.final
cdef class Snapshot:
    """One version of a layer's weights, with a Watch on each and an engine for each precision used.

    `kind` is "linear", "gru", "lstm", "gru_cell" or "lstm_cell". `weights` are a linear layer's
    two, or WEIGHT_KINDS for each layer and direction. `names` are the weights', but for a GRU or
    LSTM only of those that are not None. The engines of `last`, the previous snapshot, are kept if
    its numbers are the same.
    """

    cdef readonly list weights
    cdef list watches, names  # of the weights that are not None
    cdef list absent  # the names of biases that the layer could be given
    cdef str kind, cell
    cdef int directions, state_count
    cdef bint is_cell
    cdef Py_ssize_t inputs, layers
    cdef Py_ssize_t state_widths[2]
    cdef int array_type  # that the kernels take, unless they compute in integers
    cdef readonly dict engines  # by precision
    cdef object lock
    cdef object dtype  # of the weights, or None if they have no one float type
    cdef readonly bint is_half

    def __cinit__(self, str kind, int directions, list names, list weights, Snapshot last):
        self.kind, self.directions, self.weights = kind, directions, weights
        self.cell, self.is_cell = kind.removesuffix("_cell"), kind.endswith("_cell")
        self.state_count = 0 if kind == "linear" else CELLS[self.cell.upper()].state_count
        self.absent = []
        if self.is_cell or self.state_count == 0:
            self.absent = [name for name, weight in zip(names, weights) if weight is None]
        # Interned, so that a dict finds them by identity.
        self.names = [sys.intern(name) for name in names if name not in self.absent]
        self.watches = [Watch(weight) for weight in weights if weight is not None]
        self.engines, self.lock = {}, threading.RLock()
        if last is not None and self.has_numbers_of(last):  # new Parameters on the old memory
            self.engines, self.lock = last.engines, last.lock
        dtypes = {weight.dtype for weight in weights if weight is not None}
        if len(dtypes) == 1 and weights[0].is_floating_point() and weights[0].dim() == 2:
            self.dtype, self.inputs = weights[0].dtype, weights[0].shape[1]
        self.is_half = self.dtype not in (torch.float32, torch.float64)
        self.array_type = cnp.NPY_FLOAT64 if self.dtype == torch.float64 else cnp.NPY_FLOAT32
        if self.state_count and self.dtype is not None:
            self.layers = len(weights) // 5  # len(WEIGHT_KINDS)
            self.state_widths[0] = weights[1].shape[weights[1].dim() - 1]
            self.state_widths[1] = weights[1].shape[0] // 4

    cdef bint has_numbers_of(self, Snapshot other) except -1:
        """True if an older snapshot saw the same numbers in the same memory."""
        return self.names == other.names and all([
            (<Watch>watch).is_same_as(older) for watch, older in zip(self.watches, other.watches)
        ])

    def is_of(self, list weights):
        """True if those are this snapshot's weights, and they are unchanged."""
        return (
            len(weights) == len(self.weights)
            and all([given is own for given, own in zip(weights, self.weights)])
            and all([(<Watch>watch).is_unchanged() for watch in self.watches])
        )

    def stands_for(self, layer):
        """True if a layer still has these weights, unchanged, and none of them wants a gradient."""
        cdef dict attributes = layer.__dict__, parameters = attributes[PARAMETERS]
        cdef list flat = attributes[FLAT_WEIGHTS] if self.state_count and not self.is_cell else None
        cdef bint differentiating = is_grad_enabled()
        cdef Py_ssize_t i
        cdef Watch watch
        if flat is not None and len(flat) != len(self.watches):
            return False
        for i, watch in enumerate(self.watches):
            if parameters.get(self.names[i]) is not watch.weight or (
                flat is not None and flat[i] is not watch.weight
            ) or differentiating and watch.weight.requires_grad or not watch.is_unchanged():
                return False
        for name in self.absent:
            if parameters.get(name) is not None:
                return False
        return True

    cpdef prepare(self, str precision):
        """Get the engine's layers in a precision, which are made on first use."""
        engine = self.engines.get(precision)
        if engine is not None:
            return engine
        cdef Watch watch
        with self.lock:
            if precision not in self.engines:
                loans = [watch.loans.count for watch in self.watches]
                found = iter([watch.numbers() for watch in self.watches])
                arrays = [None if weight is None else next(found) for weight in self.weights]
                self.engines[precision] = (
                    prepare_borrowed(self.cell, self.directions, arrays, precision)
                    if self.state_count else BoundDense(*arrays, "identity", precision, True)
                )
                # A write in the meantime may have been undone, which no checksum would show.
                for watch, before in zip(self.watches, loans):
                    watch.has_changed |= watch.loans.count != before
            return self.engines[precision]

    def run(self, tuple inputs, bint batch_first, str precision):
        """Run on x, offsets, batch_sizes and the states. None if their shapes or types do not fit.

        The results are y, unless the layer is a cell, and then the final states.
        """
        if self.dtype is None:
            return None
        if not is_profiling():
            return self.compute(inputs, batch_first, precision)
        with torch.profiler.record_function(f"seqkern::frozen_{self.kind}"):
            return self.compute(inputs, batch_first, precision)

    cdef ndarray read(self, tensor):
        """View a tensor as an array, or give None if it has another type than the weights."""
        cdef ndarray array
        try:
            array = as_array(tensor)
        except (BufferError, RuntimeError, TypeError):  # a type that no kernel has
            return None
        return array if cnp.PyArray_TYPE(array) == self.array_type else None

    cdef object as_result(self, ndarray array):
        if cnp.PyArray_TYPE(array) != self.array_type:  # integer products give float32
            array = cnp.PyArray_Cast(array, self.array_type)
        return as_tensor(array)

    cdef tuple compute(self, tuple inputs, bint batch_first, str precision):
        """Do the work of run(): view the tensors, check their shapes, and call the engine."""
        cdef ndarray x = self.read(inputs[0]), steps, y
        if x is None or x.ndim == 0 or x.shape[x.ndim - 1] != self.inputs:
            return None
        if self.state_count == 0:
            return (self.as_result(self.prepare(precision).run(x, None)),)
        cdef Py_ssize_t sequences = -1  # if the states have no axis for them
        offsets = as_array(inputs[1])
        if self.is_cell:
            x = x[NEW_AXIS]  # one step
        batch_first &= x.ndim == 3
        if batch_first:
            x = cnp.PyArray_SwapAxes(x, 0, 1)
        if offsets is not None or inputs[2] is not None:
            if x.ndim != 2:
                return None
            if offsets is None:
                steps = as_array(inputs[2])
                offsets, sequences = time_major_offsets(steps), steps.max(initial=0)
            else:
                sequences = len(offsets) - 1
        elif x.ndim not in (2, 3) or x.shape[0] == 0:
            return None
        elif x.ndim == 3:
            sequences = x.shape[1]
        state = None
        if inputs[3] is not None or inputs[2 + self.state_count] is not None:
            state = self.read_state(inputs, sequences)
            if state is None:
                return None
        if self.is_cell:
            return self.as_states(self.prepare(precision).final_state(x, None, state))
        y, state = self.prepare(precision).run(x, offsets, state, None)
        if batch_first:  # PyTorch's results are time-major in memory too
            y = cnp.PyArray_SwapAxes(y, 0, 1)
        return (self.as_result(y),) + self.as_states(state)

    cdef object read_state(self, tuple inputs, Py_ssize_t sequences):
        """View the first states as the engine takes them, or return None if they do not fit."""
        cdef list arrays = []
        cdef ndarray array
        cdef int i
        for i in range(self.state_count):
            array = None if inputs[3 + i] is None else self.read(inputs[3 + i])
            if array is None:
                return None
            if self.is_cell:
                array = array[NEW_AXIS]  # one layer
            if array.ndim != 2 + (sequences >= 0) or array.shape[0] != self.layers or (
                sequences >= 0 and array.shape[1] != sequences
            ) or array.shape[array.ndim - 1] != self.state_widths[i]:
                return None
            arrays.append(array)
        return arrays[0] if self.state_count == 1 else tuple(arrays)

    cdef tuple as_states(self, state):
        if self.state_count == 1:
            return (self.as_state(state),)
        return self.as_state(state[0]), self.as_state(state[1])

    cdef object as_state(self, ndarray array):
        return self.as_result(array[0] if self.is_cell else array)
