"""What a replaced node does in a run: check its inputs, get its outputs, and call the engine.

Nothing here takes the GIL. A function that fails leaves a status in the call and returns -1.
"""

cimport cython
from libc.stdint cimport int32_t, int64_t
from libc.stdio cimport snprintf
from libc.string cimport memcmp, memset

from seqkern._base.arena cimport Arena, allocate, release, reserve
from seqkern._base.host_pool cimport HostPool, IndexTask, run_on_host, use_host_pool
from seqkern._base.parallel cimport team_size
from seqkern._base.status cimport DONE, OUT_OF_MEMORY, Status
from seqkern._bind.cells cimport BoundLayer
from seqkern._bind.dense cimport BoundDense
from seqkern._engine.linear.dense cimport DenseProduct, dense_nanoseconds, dense_product, run_dense
from seqkern._engine.linear.windows cimport Convolution, Windows, run_convolution, window_count
from seqkern._engine.ragged.batch cimport Batch, length_of, ragged_batch, uniform_batch
from seqkern._engine.rnn.forward cimport Forward, run_forward
from seqkern._engine.rnn.layer cimport INPUT_ROWS, Layer, estimate_cost
from seqkern._engine.rnn.walk cimport States, from_layer
from seqkern._simd.cell_table cimport IDENTITY
from seqkern._simd.table cimport FULL
from seqkern.onnx._c_api cimport ORT_FAIL, ORT_INVALID_ARGUMENT

cdef enum:
    MOST_AXES = 64  # as in NumPy
    MESSAGE_BYTES = 256
    PHRASE_BYTES = 128

# The positions of a recurrent operator's inputs and outputs. The cell state follows the first.
cdef enum:
    X_INPUT = 0
    LENGTHS_INPUT = 1
    STATE_INPUT = 2
    Y_OUTPUT = 0
    STATE_OUTPUT = 1

# The part of a node's serial time for which it may wait for a second thread, perhaps in vain.
cdef double PATIENCE = 1.0 / 16

# With fewer sequences than this for each thread, the steps cannot keep all threads at their peak.
cdef Py_ssize_t SEQUENCES_PER_THREAD = 3
# With fewer steps than this, W x is too small a product to take apart from them.
cdef Py_ssize_t LEAST_STEPS_AHEAD = 8

cdef struct Tensor:
    char* data
    size_t rank
    int64_t dims[MOST_AXES]


cdef inline int check(Call* call, OrtStatus status) noexcept nogil:
    if status:
        call.status = status
    return -1 if status else 0


cdef int refuse(Call* call, const char* message) noexcept nogil:
    return check(call, call.api.CreateStatus(ORT_INVALID_ARGUMENT, message))


cdef int refuse_shape(
    Call* call, const char* name, const char* wanted, const Tensor* given
) noexcept nogil:
    cdef char message[MESSAGE_BYTES]
    cdef int used = snprintf(message, MESSAGE_BYTES, "%s must have shape %s, not (", name, wanted)
    cdef size_t axis
    for axis in range(given.rank):
        if used < MESSAGE_BYTES - 32:
            used += snprintf(message + used, 30, "%s%lld", <const char*>(b", " if axis else b""),
                             <long long>given.dims[axis])
    snprintf(message + used, 2, ")")
    return refuse(call, message)


cdef int finish(Call* call, Status status) noexcept nogil:
    if status == DONE:
        return 0
    return check(call, call.api.CreateStatus(ORT_FAIL, "no memory for seqkern's scratch space"))


cdef int read_input(Call* call, size_t index, Tensor* tensor) noexcept nogil:
    """ONNX Runtime has checked its element type."""
    cdef const OrtApi* api = call.api
    cdef void* value = NULL
    cdef void* shape = NULL
    if check(call, api.KernelContext_GetInput(call.context, index, &value)):
        return -1
    if value == NULL:
        return refuse(call, "an input is missing")
    if (check(call, api.GetTensorMutableData(value, <void**>&tensor.data))
            or check(call, api.GetTensorTypeAndShape(value, &shape))):
        return -1
    cdef int failed = (
        check(call, api.GetDimensionsCount(shape, &tensor.rank))
        or check(call, api.GetDimensions(shape, tensor.dims, min(tensor.rank, <size_t>MOST_AXES)))
    )
    api.ReleaseTensorTypeAndShapeInfo(shape)
    if not failed and tensor.rank > MOST_AXES:
        return refuse(call, "an input has more than 64 axes")
    return failed


cdef int make_output(
    Call* call, size_t index, const int64_t* dims, size_t rank, char** data
) noexcept nogil:
    cdef void* value = NULL
    if check(call, call.api.KernelContext_GetOutput(call.context, index, dims, rank, &value)):
        return -1
    if value == NULL:
        return refuse(call, "an output is missing")
    return check(call, call.api.GetTensorMutableData(value, <void**>data))


cdef void run_all(void* context, IndexTask task, void* argument, size_t count) noexcept nogil:
    cdef Call* call = <Call*>context
    check(call, call.api.KernelContext_ParallelFor(call.context, task, count, 0, argument))


cdef inline HostPool pool_of(Call* call, int threads, double nanoseconds) noexcept nogil:
    return HostPool(
        threads=threads, patience=1e-9 * PATIENCE * nanoseconds, context=call, run_all=run_all
    )


cdef class Kernel:
    """The prepared weights of one node. Any number of threads may run it at once."""

    cdef int run(self, Call* call) noexcept nogil:
        return refuse(call, "this kernel has no weights")


cdef class ProductKernel(Kernel):
    """A float32 dense layer."""

    cdef BoundDense bound

    def __cinit__(self, BoundDense bound not None, int threads, **_options):
        if bound.layer.matrix.kernels.itemsize != sizeof(float):
            raise ValueError("the layer must be float32")
        self.bound, self.threads = bound, threads

    @property
    def uses_integers(self):
        return self.bound.layer.matrix.precision != FULL


@cython.final
cdef class DenseKernel(ProductKernel):
    """The layer on the last axis of its input, which a Gemm node needs to be a matrix."""

    cdef bint needs_matrix

    def __cinit__(self, bound, threads, *, bint needs_matrix):
        self.needs_matrix = needs_matrix

    cdef int run(self, Call* call) noexcept nogil:
        cdef Py_ssize_t inputs = self.bound.layer.matrix.depth, rows = 1
        cdef char wanted[PHRASE_BYTES]
        cdef Tensor x
        cdef char* y
        cdef size_t axis
        if read_input(call, 0, &x):
            return -1
        if x.rank == 0 or x.dims[x.rank - 1] != inputs or (self.needs_matrix and x.rank != 2):
            snprintf(wanted, sizeof(wanted), "(%s, %zd)",
                     <const char*>(b"rows" if self.needs_matrix else b"..."), inputs)
            return refuse_shape(call, "the input", wanted, &x)
        x.dims[x.rank - 1] = self.bound.layer.matrix.width
        if make_output(call, 0, x.dims, x.rank, &y):
            return -1
        if y == NULL:  # it is empty
            return 0
        for axis in range(x.rank - 1):
            rows *= x.dims[axis]
        cdef DenseProduct product = dense_product(&self.bound.layer, x.data, rows, y, False)
        cdef HostPool pool = pool_of(call, self.threads, 0)
        cdef const HostPool* before = use_host_pool(&pool)
        cdef Status status = run_dense(&product)
        use_host_pool(before)
        return finish(call, status)


@cython.final
cdef class ConvolutionKernel(ProductKernel):
    """The layer on windows along the last axis of a (signals, channels, length) input."""

    cdef Windows windows

    def __cinit__(self, bound, threads, *, Py_ssize_t steps, Py_ssize_t hop, padding):
        cdef Py_ssize_t before = padding[0], after = padding[1]
        if not (0 < hop <= steps and 0 <= before < steps and 0 <= after < steps):
            raise ValueError("the windows must overlap or meet, and each must touch the signal")
        if self.bound.layer.matrix.depth % steps:
            raise ValueError("the layer's inputs must be whole steps")
        self.windows = Windows(steps=steps, hop=hop, padding_before=before, padding_after=after)

    cdef int run(self, Call* call) noexcept nogil:
        cdef const Windows* windows = &self.windows
        cdef Py_ssize_t channels = self.bound.layer.matrix.depth // windows.steps
        cdef Py_ssize_t padding = windows.padding_before + windows.padding_after
        cdef Py_ssize_t least = max(1, windows.steps - padding)
        cdef char wanted[PHRASE_BYTES]
        cdef Tensor x
        if read_input(call, 0, &x):
            return -1
        if x.rank != 3 or x.dims[1] != channels or x.dims[2] < least:
            snprintf(wanted, sizeof(wanted), "(signals, %zd, %zd or more)", channels, least)
            return refuse_shape(call, "the input", wanted, &x)
        cdef Convolution convolution
        convolution.layer, convolution.x = &self.bound.layer, <const float*>x.data
        convolution.signals, convolution.length = x.dims[0], x.dims[2]
        convolution.windows = self.windows
        x.dims[1], x.dims[2] = self.bound.layer.matrix.width, window_count(windows, x.dims[2])
        if make_output(call, 0, x.dims, 3, <char**>&convolution.y):
            return -1
        cdef HostPool pool = pool_of(call, self.threads, 0)
        cdef const HostPool* before = use_host_pool(&pool)
        cdef Status status = run_convolution(&convolution)
        use_host_pool(before)
        return finish(call, status)


# One pass for each direction.
cdef struct Passes:
    Forward forward[2]
    Status status[2]


cdef void run_direction(void* job, int index, int _count) noexcept nogil:
    cdef Passes* passes = <Passes*>job
    passes.status[index] = run_forward(&passes.forward[index])


cdef Status multiply_ahead(
    Forward* run, Py_ssize_t rows, Layer* layer, Arena* arena
) noexcept nogil:
    """Find W x + b for all rows of X, on all threads, and leave the pass only its steps.

    `layer` and `arena` hold what the pass then reads. The result's bits do not change.
    """
    layer[0] = run.layers[0]
    cdef Py_ssize_t stride = layer.input.columns * sizeof(float)
    reserve(arena, rows * stride)
    if not allocate(arena):
        return OUT_OF_MEMORY
    cdef DenseProduct product = DenseProduct(
        matrix=&layer.input, dots=NULL, bias=layer.input_bias, activation=IDENTITY, x=run.x,
        x_stride=run.x_stride, rows=rows, out=reserve(arena, 0), out_stride=stride,
        out_width=layer.input.columns, interruptible=False,
    )
    layer.feed, run.layers, run.x, run.x_stride = INPUT_ROWS, layer, product.out, stride
    estimate_cost(layer)
    return run_dense(&product)


@cython.final
cdef class RecurrentKernel(Kernel):
    """The float32 directions of a GRU or LSTM node.

    It takes X, sequence_lens and the initial states, and gives Y and the final states. `inputs` and
    `outputs` say which of those the node has. All have ONNX's shapes, except that Y is (T, B, 2, H)
    for two time-major directions: the engine writes a row of Y for each row of X.
    """

    cdef tuple bound
    cdef const Layer* layers[2]
    cdef int directions
    cdef Py_ssize_t hidden
    cdef bint batch_first
    cdef bint inputs[4]
    cdef bint outputs[3]

    def __cinit__(self, tuple layers not None, inputs, outputs, *, bint batch_first, int threads):
        cdef BoundLayer first = layers[0], bound
        if len(layers) > 2:
            raise ValueError("a node has at most two directions")
        for i, bound in enumerate(layers):
            if (bound.layer.kernels.itemsize != sizeof(float)
                    or bound.layer.inputs != first.layer.inputs
                    or bound.layer.cell.state_count != first.layer.cell.state_count
                    or bound.weights[1].shape[1] != first.hidden_size
                    or bound.hidden_size != first.hidden_size):
                raise ValueError("the directions must be float32, alike and without a projection")
            self.layers[i] = &bound.layer
        self.bound, self.directions, self.hidden = layers, len(layers), first.hidden_size
        self.inputs, self.outputs = inputs, outputs
        self.batch_first, self.threads = batch_first, threads

    cdef int find_states(self, Call* call, Forward* run, int state) noexcept nogil:
        """One state's input and output, which are (D, B, H), or (B, D, H) if batch first."""
        cdef Py_ssize_t size = self.hidden * sizeof(float), sequences = run.batch.sequences
        cdef States layout = States(data=NULL, layer_stride=0, stride=size, places=NULL)
        cdef char wanted[PHRASE_BYTES]
        cdef int64_t dims[3]
        cdef Tensor given
        dims[self.batch_first], dims[1 - self.batch_first] = self.directions, sequences
        dims[2] = self.hidden
        if self.inputs[STATE_INPUT + state]:
            if read_input(call, STATE_INPUT + state, &given):
                return -1
            if given.rank != 3 or memcmp(given.dims, dims, sizeof(dims)):
                snprintf(wanted, sizeof(wanted), "(%lld, %lld, %lld)", <long long>dims[0],
                         <long long>dims[1], <long long>dims[2])
                return refuse_shape(call, b"initial_c" if state else b"initial_h", wanted, &given)
        if self.batch_first:
            layout.layer_stride, layout.stride = size, self.directions * size
        else:
            layout.layer_stride = <size_t>sequences * size
        run.initial[state] = run.final[state] = layout
        if self.inputs[STATE_INPUT + state]:
            run.initial[state].data = given.data
        if self.outputs[STATE_OUTPUT + state]:
            return make_output(call, STATE_OUTPUT + state, dims, 3, &run.final[state].data)
        return 0

    cdef int read_lengths(self, Call* call, Forward* run, Arena* arena) noexcept nogil:
        """Cut each sequence of the batch to its length, and zero the rest of Y."""
        cdef Py_ssize_t sequences = run.batch.sequences, steps = run.batch.longest
        cdef Py_ssize_t longest = 0, sequence, step, length, row
        cdef char text[PHRASE_BYTES]
        cdef Tensor given
        if read_input(call, LENGTHS_INPUT, &given):
            return -1
        if given.rank != 1 or given.dims[0] != sequences:
            snprintf(text, sizeof(text), "(%zd)", sequences)
            return refuse_shape(call, "sequence_lens", text, &given)
        reserve(arena, (sequences + 1 + run.batch.rows) * sizeof(int64_t))
        if not allocate(arena):
            return finish(call, OUT_OF_MEMORY)
        cdef int64_t* offsets = <int64_t*>reserve(arena, 0)
        cdef int64_t* rows = offsets + sequences + 1
        offsets[0] = 0
        for sequence in range(sequences):
            length = (<const int32_t*>given.data)[sequence]
            if not 0 <= length <= steps:
                snprintf(text, sizeof(text), "sequence_lens[%zd] is %zd, but must be from 0 to %zd",
                         sequence, length, steps)
                return refuse(call, text)
            offsets[sequence + 1], longest = offsets[sequence] + length, max(longest, length)
            for step in range(steps if run.y else length):
                row = sequence * steps + step if self.batch_first else step * sequences + sequence
                if step < length:
                    rows[offsets[sequence] + step] = row
                else:
                    memset(run.y + row * run.y_stride, 0, run.y_stride)
        run.batch = ragged_batch(offsets, sequences, longest)
        run.batch.row_order = rows
        return 0

    cdef int describe(self, Call* call, Forward* run) noexcept nogil:
        """The pass of the first direction, over whole sequences."""
        cdef Py_ssize_t inputs = self.layers[0].inputs
        cdef char wanted[PHRASE_BYTES]
        cdef Tensor x
        cdef int state
        if read_input(call, X_INPUT, &x):
            return -1
        if x.rank != 3 or x.dims[2] != inputs:
            snprintf(wanted, sizeof(wanted), "(%s, %zd)", <const char*>(
                b"sequences, steps" if self.batch_first else b"steps, sequences"
            ), inputs)
            return refuse_shape(call, "X", wanted, &x)
        memset(run, 0, sizeof(Forward))
        run.layer_count, run.x, run.x_stride = 1, x.data, inputs * sizeof(float)
        run.y_stride = self.directions * self.hidden * sizeof(float)
        run.batch = uniform_batch(x.dims[1 - self.batch_first], x.dims[self.batch_first])
        run.batch.time_major = not self.batch_first and run.batch.sequences > 1
        for state in range(self.layers[0].cell.state_count):
            if self.find_states(call, run, state):
                return -1
        x.dims[2], x.dims[3] = self.directions, self.hidden
        if self.directions == 1 and not self.batch_first:
            x.dims[1], x.dims[2] = 1, run.batch.sequences
        return make_output(call, Y_OUTPUT, x.dims, 4, &run.y) if self.outputs[Y_OUTPUT] else 0

    cdef Forward direction(self, const Forward* first, int index) noexcept nogil:
        cdef Forward run = first[0]
        cdef int state
        run.layers = self.layers[index]
        if run.y:
            run.y += index * self.hidden * sizeof(float)
        for state in range(run.layers.cell.state_count):
            run.initial[state] = from_layer(run.initial[state], index)
            run.final[state] = from_layer(run.final[state], index)
        return run

    cdef Status run_directions(
        self, Call* call, const Forward* first, Py_ssize_t padded_rows
    ) noexcept nogil:
        cdef const Batch* batch = &first.batch
        cdef double nanoseconds = batch.rows * self.layers[0].row_nanoseconds
        # The first row waits for the weights, so it takes about four times as long.
        cdef HostPool pool = pool_of(
            call, self.threads, nanoseconds + 3 * self.layers[0].row_nanoseconds
        )
        cdef const HostPool* before = use_host_pool(&pool)
        cdef int threads = team_size(self.directions * nanoseconds, self.threads), i
        # A thread for each direction needs no barrier, and each reads only its own weights. More
        # threads than two do better on one direction at a time, given sequences to share out.
        cdef bint side_by_side = (
            self.directions == 2 and threads > 1 and min(threads, batch.sequences) <= 2
        )
        cdef bint ahead = (
            threads > 1 + side_by_side and batch.longest >= LEAST_STEPS_AHEAD
            and batch.sequences < SEQUENCES_PER_THREAD * threads
            and team_size(dense_nanoseconds(&self.layers[0].input, batch.rows), threads) > 1
        )
        cdef Status status = DONE
        cdef Passes passes
        cdef Layer layers[2]
        cdef Arena arenas[2]
        for i in range(self.directions):
            passes.forward[i], arenas[i] = self.direction(first, i), Arena(NULL, 0)
            if ahead and status == DONE:
                status = multiply_ahead(&passes.forward[i], padded_rows, &layers[i], &arenas[i])
            if not side_by_side and status == DONE:
                status = run_forward(&passes.forward[i])
        if side_by_side and status == DONE:
            run_on_host(run_direction, &passes, 2, False)
            status = passes.status[1] if passes.status[0] == DONE else passes.status[0]
        for i in range(self.directions):
            release(&arenas[i])
        use_host_pool(before)
        return status

    cdef void zero_empty(self, const Batch* batch, States final) noexcept nogil:
        """In ONNX Runtime an empty sequence ends in zeros, whatever state it began with."""
        cdef Py_ssize_t sequence
        cdef int i
        for sequence in range(batch.sequences if final.data else 0):
            for i in range(self.directions if length_of(batch, sequence) == 0 else 0):
                memset(from_layer(final, i).data + sequence * final.stride, 0,
                       self.hidden * sizeof(float))

    cdef int run(self, Call* call) noexcept nogil:
        cdef Arena arena = Arena(NULL, 0)
        cdef Forward first
        if self.describe(call, &first):
            return -1
        cdef Py_ssize_t padded_rows = first.batch.rows
        cdef int failed = self.inputs[LENGTHS_INPUT] and self.read_lengths(call, &first, &arena)
        cdef int state
        if not failed and first.batch.rows:
            failed = finish(call, self.run_directions(call, &first, padded_rows))
        for state in range(0 if failed else self.layers[0].cell.state_count):
            self.zero_empty(&first.batch, first.final[state])
        release(&arena)
        return failed
