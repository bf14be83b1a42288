# Reads and makes the tensors of one run of a node.
#
# Nothing here takes the GIL. A function that fails leaves a status in the call and returns -1.

from libc.stdint cimport int64_t
from libc.stdio cimport snprintf
from libc.string cimport memcmp, memcpy

from seqkern._adapter_api cimport Arena, DONE, OUT_OF_MEMORY, Status, allocate, reserve
from seqkern.onnx._c_api cimport ORT_FAIL, ORT_INVALID_ARGUMENT, OrtApi, OrtStatus

cdef enum:
    MOST_AXES = 64  # as in NumPy
    MOST_INPUTS = 4
    MOST_OUTPUTS = 3
    MESSAGE_BYTES = 256
    PHRASE_BYTES = 128

# A tensor of float32 or int32. Both take four bytes.
cdef struct Tensor:
    char* data
    size_t rank
    int64_t dims[MOST_AXES]

# One run of one node.
cdef struct Call:
    const OrtApi* api
    void* context
    OrtStatus status  # of the failure, if there was one
    int output_count
    char* output_starts[MOST_OUTPUTS]
    char* output_ends[MOST_OUTPUTS]
    int copy_count
    Arena copies[MOST_INPUTS]  # of inputs that share memory with an output


cdef inline int check(Call* call, OrtStatus status) noexcept nogil:
    """Keep a failed status in the call and return -1, or return 0 for success."""
    if status:
        call.status = status
    return -1 if status else 0


cdef inline int refuse(Call* call, const char* message) noexcept nogil:
    """Fail the call with an invalid-argument error."""
    return check(call, call.api.CreateStatus(ORT_INVALID_ARGUMENT, message))


cdef inline void spell_shape(
    char* text, size_t size, const char* start, const int64_t* dims, size_t rank
) noexcept nogil:
    """Write `start`, and then the sizes and a closing bracket."""
    cdef size_t used = snprintf(text, size, "%s", start), axis
    for axis in range(rank):
        if used + 32 < size:
            used += snprintf(text + used, 30, "%s%lld", <const char*>(b", " if axis else b""),
                             <long long>dims[axis])
    snprintf(text + used, 2, ")")


cdef inline int refuse_shape(
    Call* call, const char* name, const char* wanted, const Tensor* given
) noexcept nogil:
    cdef char start[MESSAGE_BYTES]
    cdef char message[MESSAGE_BYTES]
    snprintf(start, MESSAGE_BYTES, "%s must have shape %s, not (", name, wanted)
    spell_shape(message, MESSAGE_BYTES, start, given.dims, given.rank)
    return refuse(call, message)


cdef inline int check_shape(
    Call* call, const char* name, const Tensor* given, const int64_t* dims, size_t rank
) noexcept nogil:
    cdef char wanted[PHRASE_BYTES]
    if given.rank == rank and memcmp(given.dims, dims, rank * sizeof(int64_t)) == 0:
        return 0
    spell_shape(wanted, PHRASE_BYTES, "(", dims, rank)
    return refuse_shape(call, name, wanted, given)


cdef inline int finish(Call* call, Status status) noexcept nogil:
    """Fail the call, as out of memory, unless the engine's status is DONE."""
    if status == DONE:
        return 0
    return check(call, call.api.CreateStatus(ORT_FAIL, "no memory for seqkern's scratch space"))


cdef inline size_t count_of(const int64_t* dims, size_t rank) noexcept nogil:
    cdef size_t count = 1, axis
    for axis in range(rank):
        count *= dims[axis]
    return count


cdef inline int read_input(Call* call, size_t index, Tensor* tensor) noexcept nogil:
    """Get an input's data and shape. ONNX Runtime has checked its element type."""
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


cdef inline int make_output(
    Call* call, size_t index, const int64_t* dims, size_t rank, char** data
) noexcept nogil:
    """Get an output's memory from ONNX Runtime, and note its extent for keep_apart."""
    cdef void* value = NULL
    if check(call, call.api.KernelContext_GetOutput(call.context, index, dims, rank, &value)):
        return -1
    if value == NULL:
        return refuse(call, "an output is missing")
    if check(call, call.api.GetTensorMutableData(value, <void**>data)):
        return -1
    call.output_starts[call.output_count] = data[0]
    call.output_ends[call.output_count] = data[0] + 4 * count_of(dims, rank)
    call.output_count += 1
    return 0


cdef inline int keep_apart(Call* call, Tensor* tensor) noexcept nogil:
    """Copy an input if the program has bound any of its memory as an output too."""
    cdef size_t size = 4 * count_of(tensor.dims, tensor.rank)
    cdef Arena* copy = &call.copies[call.copy_count]
    cdef int i
    for i in range(call.output_count):
        if tensor.data < call.output_ends[i] and call.output_starts[i] < tensor.data + size:
            copy[0] = Arena(NULL, size)
            if not allocate(copy):
                return finish(call, OUT_OF_MEMORY)
            call.copy_count += 1
            tensor.data = <char*>memcpy(reserve(copy, size), tensor.data, size)
            break
    return 0
