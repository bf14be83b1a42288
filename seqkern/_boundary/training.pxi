# A forward pass that is kept for its gradients.

from seqkern._loops.gru_backward cimport Backward, run_backward
from seqkern._simd.table cimport LANE_SLOTS, STATE


@cython.final
cdef class Tape:
    """What a network's backward pass needs: the call, and five numbers per unit and row."""

    cdef Network network
    cdef Call call
    cdef list saved
    cdef tuple x_shape, h0_shape, y_shape, h_shape

    cdef ndarray level_output(self, Py_ssize_t first, Py_ssize_t width):
        """Rebuilt from the saved states, which is cheaper than keeping it."""
        cdef Py_ssize_t size = self.network.state_bytes, rows = self.call.batch.rows, side
        cdef ndarray y = new_matrix(rows, width * self.network.hidden, self.network.dtype)
        cdef char* target = PyArray_BYTES(y)
        cdef const char* source
        for side in range(width):
            source = PyArray_BYTES(self.saved[first + side]) + STATE * size
            with nogil:
                copy_rows(target + side * size, width * size, source, LANE_SLOTS * size, rows, size)
        return y

    cdef ndarray read_gradient(self, value, str name, tuple shape):
        if value is None:
            return None
        cdef ndarray array = as_real(as_array(value, name), name, self.network.kind)
        if shape_of(array) != shape and not (is_blank(array) and 0 in shape):
            raise ValueError(f"{name} must have shape {shape}, not {shape_of(array)}")
        return array

    cdef tuple through_cell(self, Py_ssize_t index, Backward* run):
        """Run one cell backwards, and return its weights' gradients."""
        cdef Cell cell = self.network.cells[index]
        cdef Py_ssize_t gates = 3 * self.network.hidden
        cdef cnp.dtype dtype = self.network.dtype
        cdef ndarray weight_ih = new_matrix(gates, cell.layer.input.panels.depth, dtype)
        cdef ndarray weight_hh = new_matrix(gates, self.network.hidden, dtype)
        cdef ndarray bias_ih = new_vector(gates, dtype), bias_hh = new_vector(gates, dtype)
        run.layer, run.saved = &cell.layer, PyArray_BYTES(self.saved[index])
        run.initial = from_layer(self.call.initial, index)
        run.weight_ih = PyArray_BYTES(cell.weights[0])
        run.weight_hh = PyArray_BYTES(cell.weights[1])
        run.grad_weight_ih, run.grad_weight_hh = PyArray_BYTES(weight_ih), PyArray_BYTES(weight_hh)
        run.grad_bias_ih, run.grad_bias_hh = PyArray_BYTES(bias_ih), PyArray_BYTES(bias_hh)
        cdef Status status
        with nogil:
            status = run_backward(run)
        raise_for(status)
        check_between_passes()
        return (weight_ih, weight_hh, None if cell.weights[2] is None else bias_ih,
                None if cell.weights[3] is None else bias_hh)

    def backward(self, grad_y, grad_h, bint for_x=True):
        """The gradients of x and h0, and a list of each cell's four."""
        cdef Network network = self.network
        cdef ndarray above = self.read_gradient(grad_y, "grad_y", self.y_shape), below, x, part
        cdef ndarray last = self.read_gradient(grad_h, "grad_h", self.h_shape), first = None
        cdef Py_ssize_t size = network.state_bytes, index = network.count, level, width, side
        cdef Py_ssize_t sequences = self.call.batch.sequences, inputs
        cdef Backward run
        cdef list weights = [None] * network.count
        if self.h0_shape is not None:
            first = new_matrix(network.count * sequences, network.hidden, network.dtype)
        run.batch = self.call.batch
        for level in range(len(network.widths) - 1, -1, -1):
            width, below = network.widths[level], None
            index -= width
            x, inputs = self.call.x, network.layers[index].input.panels.depth
            if level:
                x = self.level_output(index - network.widths[level - 1], network.widths[level - 1])
            for side in range(width):
                part = new_matrix(run.batch.rows, inputs, network.dtype) if level or for_x else None
                run.x, run.grad_x = PyArray_BYTES(x), data_of(part)
                run.grad_y, run.grad_y_stride = data_of(above), width * size
                if run.grad_y:
                    run.grad_y += side * size
                run.grad_final = from_layer(dense_states(last, sequences, size), index + side)
                run.grad_initial = from_layer(dense_states(first, sequences, size), index + side)
                weights[index + side] = self.through_cell(index + side, &run)
                if below is None:
                    below = part
                else:
                    with np.errstate(all="ignore"):
                        below += part
            above = below
        return (None if above is None else above.reshape(self.x_shape),
                None if first is None else self.shaped_like_h0(first), weights)

    cdef ndarray shaped_like_h0(self, ndarray gradient):
        if self.call.initial.stride or self.call.initial.data == NULL:
            return gradient.reshape(self.h0_shape)
        with np.errstate(all="ignore"):  # one state served every sequence
            total = gradient.reshape(self.network.count, -1, self.network.hidden).sum(1, FLOAT64)
            return total.astype(self.network.dtype).reshape(self.h0_shape)


def record(Network network not None, x, offsets, h0):
    """Run a network of features. Returns y, h and the tape."""
    for cell in network.cells:
        if (<Cell>cell).layer.precision != FULL:
            raise ValueError(f"vjp needs precision 'full', not {cell.options()['precision']!r}; "
                             "train with_precision('full')")
    cdef Tape tape = Tape.__new__(Tape)
    cdef Call call = network.read_sequences(x, offsets, h0)
    cdef ndarray y = network.new_y(call, None), h = network.new_h(call, None)
    # The backward pass reads whole vectors.
    cdef Py_ssize_t size = call.batch.rows * LANE_SLOTS * network.hidden + CACHE_LINE
    tape.network, tape.call = network, call
    tape.saved = [new_vector(size, network.dtype) for _ in range(network.count)]
    tape.x_shape, tape.y_shape, tape.h_shape = shape_of(call.x), shape_of(y), shape_of(h)
    tape.h0_shape = None if h0 is None else shape_of(call.h0)
    network.execute(call, y, h, tape.saved)
    return y, h, tape
