# One GRU's weights, checked and prepared.

cimport cython
from libc.math cimport INFINITY
from libc.stdlib cimport free
from libc.string cimport memset

from seqkern._loops.gru_layer cimport FEATURES, TOKENS, Layer, Weights, prepare_layer, project_table
from seqkern._loops.matmul cimport FEW_ROWS
from seqkern._loops.memory cimport CACHE_LINE, DONE
from seqkern._simd.table cimport FULL, SIGMOID, TANH, Activation, GateRule, Precision, Strided

cdef tuple WEIGHT_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


cdef Strided transposed(ndarray weight, Py_ssize_t first_row) noexcept:
    """Describe weights that have a row per output."""
    cdef Py_ssize_t size = cnp.PyArray_ITEMSIZE(weight), row = size * weight.shape[weight.ndim - 1]
    return Strided(PyArray_BYTES(weight) + first_row * row, size, row)


cdef void bias_by_gate(const char** gates, ndarray bias) noexcept:
    cdef int gate
    for gate in range(3):
        gates[gate] = NULL
        if bias is not None:
            gates[gate] = PyArray_BYTES(bias) + gate * (cnp.PyArray_NBYTES(bias) // 3)


@cython.final
cdef class Cell:
    """Owns a prepared layer. Built only by the functions below, so it is never half made."""

    cdef Layer layer
    cdef int kind
    cdef object borrowed  # whatever else the layer points into
    cdef Py_ssize_t vocabulary
    cdef readonly tuple weights

    def __dealloc__(self):
        free(self.layer.allocation)

    @property
    def dtype(self):
        return dtype_for(self.kind)

    def options(self):
        """The keyword arguments of make_cell(), as plain Python values."""
        cdef GateRule rule = self.layer.rule
        return {
            "reset_after": rule.reset_after,
            "update_keeps_state": rule.update_keeps_state,
            "gate_activation": ACTIVATIONS[rule.gate_activation],
            "activation": ACTIVATIONS[rule.activation],
            "preactivation_clip": None if rule.clip == INFINITY else rule.clip,
            "reverse": self.layer.reverse,
            "precision": PRECISIONS[self.layer.precision],
        }

    cdef int prepare(self, const Weights* weights, bint few_rows) except -1:
        cdef bint prepared
        self.layer.kernels = kernels_for(self.kind)
        with nogil:
            prepared = prepare_layer(&self.layer, weights, few_rows)
        if not prepared:
            raise MemoryError("no memory for the prepared weights")
        return 0

    cdef void use_usual_rule(self) noexcept:
        self.layer.rule.reset_after = self.layer.rule.update_keeps_state = True
        self.layer.rule.gate_activation, self.layer.rule.activation = SIGMOID, TANH
        self.layer.rule.clip, self.layer.feed = INFINITY, FEATURES

    cdef void order_gates(self, Py_ssize_t hidden, int reset, int update, int candidate) noexcept:
        """Say which block of the input weights, or of a projected row, each gate has."""
        cdef GateRule* rule = &self.layer.rule
        rule.hidden, rule.reset_at = hidden, reset * hidden
        rule.update_at, rule.candidate_at = update * hidden, candidate * hidden

    cdef Weights matrices(self, ndarray w, ndarray u) noexcept:
        """Input and recurrent weights whose row blocks are both in that order, with no biases."""
        cdef Weights weights
        memset(&weights, 0, sizeof(weights))
        weights.inputs, weights.input = w.shape[w.ndim - 1], transposed(w, 0)
        weights.recurrent[0] = transposed(u, self.layer.rule.reset_at)
        weights.recurrent[1] = transposed(u, self.layer.rule.update_at)
        weights.recurrent[2] = transposed(u, self.layer.rule.candidate_at)
        return weights

    cdef int load(self, weight_ih, weight_hh, bias_ih, bias_hh, bint copy, bint few_rows) except -1:
        """Check and prepare weights in PyTorch's layout."""
        cdef ndarray w = as_array(weight_ih, "weight_ih"), u = as_array(weight_hh, "weight_hh")
        self.kind = common_type(w, "weight_ih", u, "weight_hh")
        if u.ndim != 2 or u.shape[0] != 3 * u.shape[1] or u.shape[1] == 0:
            raise ValueError(f"weight_hh must have shape (3H, H) with H >= 1, not {shape_of(u)}")
        cdef Py_ssize_t hidden = u.shape[1]
        if w.ndim != 2 or w.shape[0] != 3 * hidden:
            raise ValueError(f"weight_ih must have shape ({3 * hidden}, E), not {shape_of(w)}")
        kept = []
        for name, array in zip(WEIGHT_NAMES, (w, u, bias_ih, bias_hh)):
            if array is not None:
                array = as_real(as_array(array, name), name, self.kind)
                if len(kept) >= 2 and array.shape != (3 * hidden,):
                    raise ValueError(f"{name} must have shape ({3 * hidden},), not {array.shape}")
                if copy:
                    array = frozen_copy(array, name, self.kind)
            kept.append(array)
        self.weights = tuple(kept)
        if self.layer.precision != FULL:
            self.kind = NPY_FLOAT32
            kept = [None if array is None else as_type(array, NPY_FLOAT32) for array in kept]

        self.order_gates(hidden, 0, 1, 2)
        cdef Weights weights = self.matrices(kept[0], kept[1])
        weights.input_bias = data_of(kept[2])
        bias_by_gate(weights.recurrent_bias, kept[3])
        return self.prepare(&weights, few_rows)


def make_cell(
    weight_ih, weight_hh, bias_ih, bias_hh, *, reset_after, update_keeps_state, gate_activation,
    activation, preactivation_clip, reverse, precision,
):
    """A cell with its own copy of weights in PyTorch's layout."""
    cdef Cell cell = Cell.__new__(Cell)
    cell.layer.rule.reset_after = read_flag(reset_after, "reset_after")
    cell.layer.rule.update_keeps_state = read_flag(update_keeps_state, "update_keeps_state")
    cell.layer.rule.gate_activation = <Activation>read_activation(
        gate_activation, "gate_activation", False
    )
    cell.layer.rule.activation = <Activation>read_activation(activation, "activation", False)
    cell.layer.rule.clip = read_clip(preactivation_clip)
    cell.layer.reverse = read_flag(reverse, "reverse")
    cell.layer.feed = FEATURES
    cell.layer.precision = <Precision>read_precision(precision)
    cell.load(weight_ih, weight_hh, bias_ih, bias_hh, True, False)
    return cell


def borrowing_cell(weights, bint reverse, Py_ssize_t rows):
    """PyTorch's GRU for one call on that many rows. The weights must not change meanwhile."""
    cdef Cell cell = Cell.__new__(Cell)
    cell.use_usual_rule()
    cell.layer.reverse = reverse
    weight_ih, weight_hh, bias_ih, bias_hh = weights
    cell.load(weight_ih, weight_hh, bias_ih, bias_hh, False, rows <= FEW_ROWS)
    return cell


def embedding_table(Cell cell not None, table):
    """A checked, private copy of the embeddings that feed `cell`."""
    cdef ndarray given = as_array(table, "table")
    cdef Py_ssize_t inputs = cell.layer.input.panels.depth
    if is_blank(given):
        given = given.reshape(0, inputs)
    if given.ndim != 2 or given.shape[1] != inputs:
        raise ValueError(f"table must have shape (tokens, {inputs}), not {shape_of(given)}")
    # In the type of the weights, so that a change of precision can be undone.
    return frozen_copy(given, "table", cnp.PyArray_TYPE(cell.weights[0]))


def embed_cell(Cell cell not None, ndarray table not None):
    """The same cell, fed by ids into a table from embedding_table()."""
    cdef Py_ssize_t tokens = table.shape[0]
    table = as_type(table, cell.kind)
    cdef ndarray projected = np.empty(
        tokens * cell.layer.rule.projected_width + CACHE_LINE, dtype_for(cell.kind)
    )
    cdef char* start = PyArray_BYTES(projected) + -<size_t>PyArray_BYTES(projected) % CACHE_LINE
    cdef const char* embeddings = PyArray_BYTES(table)
    cdef bint done
    with nogil:
        done = project_table(&cell.layer, embeddings, tokens, start)
    raise_for(DONE if done else OUT_OF_MEMORY)
    cdef Cell result = Cell.__new__(Cell)
    result.layer, result.kind, result.vocabulary = cell.layer, cell.kind, tokens
    result.layer.allocation, result.layer.feed, result.layer.table = NULL, TOKENS, start
    result.borrowed = cell, projected
    return result
