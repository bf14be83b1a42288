"""Keeps a recurrent pass, and runs it backward for its gradients."""

import numpy as np

cimport cython
cimport numpy as cnp
from libc.string cimport memset
from numpy cimport PyArray_BYTES, ndarray

from seqkern._base.status cimport Status
from seqkern._bind.arguments cimport data_of, own_copy, take_gil
from seqkern._bind.cells cimport BoundLayer
from seqkern._bind.recurrent cimport Call, Network, State
from seqkern._bind.results cimport (
    FLOAT64,
    INT64,
    Shape,
    as_tuple,
    new_array,
    new_vector,
    raise_for,
    read_gradient,
)
from seqkern._engine.linear.matrix cimport blas_beats_packing
from seqkern._engine.ragged.batch cimport Batch
from seqkern._engine.rnn.backward cimport Backward
from seqkern._engine.rnn.cell cimport PARAMETERS, state_width
from seqkern._engine.rnn.forward_pass cimport Forward
from seqkern._engine.rnn.layer cimport largest_matrix
from seqkern._engine.rnn.stack cimport run_stack_backward
from seqkern._simd.table cimport FULL

cnp.import_array()


@cython.final
cdef class Tape:
    """Keeps what a backward pass needs: the network, the call, and the saved rows."""

    cdef object shaped_like_initial(self, ndarray gradient, int index):
        """Give the gradient of initial state array `index` the shape that the caller gave it.

        If all sequences shared one state, their gradients are summed. If none was given, it is
        None.
        """
        cdef State initial = self.call.initial[index]
        cdef Network network = self.network
        cdef Shape shape
        if initial is None:
            return None
        if initial.states.data == NULL:
            return new_vector(0, network.dtype)
        network.shape_state(&shape, index, not initial.shared, self.call.batch.sequences)
        if initial.shared:
            with np.errstate(all="ignore"):
                gradient = gradient.sum(1, FLOAT64).astype(network.dtype)
        return gradient.reshape(as_tuple(&shape))

    cdef tuple gradients(self, grad_y, tuple grad_final, bint for_x):
        """Run the backward pass, and return (grad_x, grad_initial, by_layer).

        grad_x is None unless `for_x`. grad_initial has an entry for each state array, and by_layer
        has a list for each layer, indexed by Parameter.
        """
        cdef Network network = self.network
        cdef Call call = self.call
        cdef Py_ssize_t sequences = call.batch.sequences, layers = network.stack.layer_count, i
        cdef str name = "grad_h" if len(grad_final) == 1 else "grad_state"
        cdef bint any_initial = call.initial.count(None) < len(call.initial)
        cdef Forward forward = network.forward_over(call, None)
        cdef Backward run
        cdef Shape shape
        memset(&run, 0, sizeof(run))
        run.batch, run.saved = call.batch, PyArray_BYTES(self.saved)
        run.x, run.x_stride, run.initial = forward.x, forward.x_stride, forward.initial
        network.shape_rows(&shape, call, network.outputs)
        cdef ndarray above = read_gradient(grad_y, "grad_y", &shape, network.kind)
        network.shape_rows(&shape, call, network.inputs)
        cdef ndarray grad_x = new_array(&shape, network.dtype) if for_x else None
        run.grad_y, run.grad_x = data_of(above), data_of(grad_x)
        cdef list last = [], first = []
        for i in range(len(grad_final)):
            network.shape_state(&shape, i, call.batched, sequences)
            last.append(
                read_gradient(grad_final[i], network.name_of(name, i), &shape, network.kind)
            )
            shape.ndim, shape.dims[0], shape.dims[1] = 3, layers, sequences
            shape.dims[2] = state_width(network.cell, i)
            first.append(new_array(&shape, network.dtype) if any_initial else None)
            run.grad_final[i] = network.whole_states(last[i], i, sequences)
            run.grad_initial[i] = network.whole_states(first[i], i, sequences)
        cdef list weights = [
            None if weight is None else np.empty_like(weight)
            for bound in network.bound for weight in (<BoundLayer>bound).weights
        ]
        cdef ndarray pointers = new_vector(len(weights), INT64)
        run.gradients = <char**>PyArray_BYTES(pointers)
        for i in range(len(weights)):
            run.gradients[i] = data_of(weights[i])
        run.in_place = blas_suits(network.bound, &call.batch)
        cdef void* python = network.release_gil(3 * call.batch.rows)
        cdef Status status = run_stack_backward(&network.stack, &run)
        take_gil(python)
        raise_for(status)
        return (grad_x, tuple([self.shaped_like_initial(first[i], i) for i in range(len(first))]),
                [weights[i * PARAMETERS:(i + 1) * PARAMETERS] for i in range(layers)])

    def backward(self, grad_y, grad_state):
        cdef tuple given = self.network.parts_of(grad_state, "grad_state")
        grad_x, initial, weights = self.gradients(grad_y, given, True)
        if all([each is None for each in initial]):
            return grad_x, None, weights
        return grad_x, self.network.as_state(initial), weights


cdef bint blas_suits(layers, const Batch* batch) except -1:
    """True if BLAS on the caller's weights beats packing them for this one batch."""
    cdef Py_ssize_t largest = 0
    for bound in layers:
        largest = max(largest, largest_matrix(&(<BoundLayer>bound).layer))
    return blas_beats_packing(largest, batch.rows, batch.longest)


def record(Network network not None, x, offsets, state):
    """Run a network that takes features, and return y, the final state and the tape."""
    for bound in network.bound:
        if (<BoundLayer>bound).layer.precision != FULL:
            raise ValueError(
                f"vjp needs precision 'full', not {bound.options()['precision']!r}; "
                "train with_precision('full')"
            )
    cdef Tape tape = Tape.__new__(Tape)
    cdef Call call = network.read_sequences(x, offsets, network.parts_of(state, "state"))
    cdef State initial
    cdef ndarray y = network.new_y(call, None)  # first: it refuses rows whose sizes would overflow
    cdef Py_ssize_t saved_size = network.saved_size(call)
    # The caller may refill its arrays before the backward pass, so they are copied. x shares one
    # block with the saved rows: once the freed memory is twice the largest block, glibc returns it
    # to the system, and the next training step would have to fault it in again.
    tape.saved = new_vector(saved_size + call.batch.rows * network.inputs, network.dtype)
    tape.saved[saved_size:] = call.x.ravel()
    call.x, call.given_x = tape.saved[saved_size:], None
    for initial in call.initial:
        if initial is not None and initial.states.data:
            initial.array, initial.given = own_copy(initial.array, initial.given), None
            initial.states.data = PyArray_BYTES(initial.array)
    cdef tuple final = network.new_states(call)
    tape.network, tape.call = network, call
    network.execute(call, y, final, tape.saved)
    return y, network.as_state(final), tape
