"""Runs PyTorch's recurrent layers on their own weights, which are not copied."""

cimport numpy as cnp
from numpy cimport ndarray

from seqkern._bind.arguments cimport as_array, as_real, read_precision, shape_of
from seqkern._bind.cells cimport BoundLayer, borrowed_layer
from seqkern._bind.recurrent cimport Call, Network
from seqkern._bind.results cimport new_vector
from seqkern._bind.tape cimport Tape, blas_suits
from seqkern._engine.rnn.layer cimport Layer
from seqkern._simd.table cimport FULL, Precision

cnp.import_array()


cdef Network borrowed_network(str cell, int directions, list weights, precision=None):
    """Make an unprepared network of PyTorch's layers, from five weights for each direction.

    A weight that a layer lacks is None. Without a precision, the network serves only one pass.
    """
    if directions not in (1, 2) or not weights or len(weights) % (5 * directions):
        raise ValueError(f"{len(weights)} weights do not make layers of {directions} directions")
    cdef Precision chosen = FULL if precision is None else <Precision>read_precision(precision)
    cdef list layers = [
        borrowed_layer(cell, weights[i:i + 5], chosen) for i in range(0, len(weights), 5)
    ]
    cdef BoundLayer bound
    for i, bound in enumerate(layers):
        bound.layer.reverse, bound.layer.serves_one_pass = i % directions, precision is None
    levels = [layers[i:i + directions] for i in range(0, len(layers), directions)]
    return Network(levels, stacked=True, batch_first=False)


cdef int prepare_network(Network network, bint in_place) except -1:
    """Prepare each layer, and refresh the network's own copy of it."""
    cdef BoundLayer bound
    network.row_nanoseconds = 0
    for i, bound in enumerate(network.bound):
        bound.prepare(in_place)
        (<Layer*>network.stack.layers)[i] = bound.layer
        network.row_nanoseconds += bound.layer.row_nanoseconds
    return 0


def prepare_borrowed(str cell, int directions, weights, precision):
    """Prepare PyTorch's layers with no copy of their weights, which later calls may read."""
    cdef Network network = borrowed_network(cell, directions, list(weights), precision)
    prepare_network(network, False)
    return network


cdef tuple one_for_each_state(Network network, states, str name):
    if len(states) != network.cell.state_count:
        raise ValueError(f"{name} must have {network.cell.state_count} entries, not {len(states)}")
    return tuple(states)


def run_borrowed(str cell, int directions, weights, x, offsets, states, out, bint save):
    """Run PyTorch's layers on weights that may change after the call.

    The results go to `out`, which has new arrays for y and each final state. If `save` is set,
    return the saved rows that backward_borrowed() needs.
    """
    cdef Network network = borrowed_network(cell, directions, list(weights))
    cdef Call call = network.read_sequences(
        x, offsets, one_for_each_state(network, states, "states")
    )
    prepare_network(network, blas_suits(network.bound, &call.batch))
    cdef ndarray y = network.new_y(call, out[0])
    cdef ndarray saved = new_vector(network.saved_size(call), network.dtype) if save else None
    final = [network.new_state(call, i, out[1 + i]) for i in range(network.cell.state_count)]
    network.execute(call, y, tuple(final), saved)
    return saved


def backward_borrowed(
    str cell, int directions, weights, x, offsets, states, saved, grad_y, grad_states, bint for_x
):
    """Compute the gradients of the states, the weights and, if `for_x`, x of a run_borrowed()."""
    cdef Tape tape = Tape.__new__(Tape)
    cdef Network network = borrowed_network(cell, directions, list(weights))
    tape.network = network
    tape.call = network.read_sequences(x, offsets, one_for_each_state(network, states, "states"))
    tape.saved = as_real(as_array(saved, "saved"), "saved", network.kind)
    if shape_of(tape.saved) != (network.saved_size(tape.call),):
        raise ValueError(f"saved must have shape ({network.saved_size(tape.call)},), "
                         f"not {shape_of(tape.saved)}")
    grad_x, grad_initial, by_layer = tape.gradients(
        grad_y, one_for_each_state(network, grad_states, "grad_states"), for_x
    )
    return grad_x, grad_initial, [gradient for layer in by_layer for gradient in layer[:5]]
