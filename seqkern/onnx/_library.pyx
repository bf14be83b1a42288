"""Defines seqkern's custom operators. ONNX Runtime loads this module's own file as their library.

A node names its kernel by a random number, so no model file can point at memory, nor meet the
weights of another model. ONNX Runtime holds a reference to each kernel for as long as it needs it.
"""

import contextvars
import secrets
import weakref

from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int64_t
from libc.string cimport memset

from seqkern._adapter_api cimport HostPool, IndexTask, release, use_host_pool
from seqkern.onnx._c_api cimport (
    API_VERSION,
    CUSTOM_OP_VERSION,
    DEFAULT_MEMORY,
    FLOAT_ELEMENTS,
    INT32_ELEMENTS,
    OPTIONAL,
    ORT_FAIL,
    REQUIRED,
    OrtApi,
    OrtApiBase,
    OrtCustomOp,
    OrtStatus,
)
from seqkern.onnx._kernels cimport Kernel
from seqkern.onnx._tensors cimport MOST_INPUTS, MOST_OUTPUTS, Call, check


# ONNX Runtime looks up this C symbol, which forwards to `register`.
cdef extern from *:
    """
    static void *(*registration)(void *, const void *);
    Py_EXPORTED_SYMBOL void *RegisterCustomOps(void *options, const void *base) {
        return registration ? registration(options, base) : NULL;
    }
    """
    OrtStatus (*registration)(void* options, const void* base) noexcept nogil

DOMAIN = "seqkern"
# The size of the pool of the session that is being made. ONNX Runtime does not tell its operators.
POOL_THREADS = contextvars.ContextVar("POOL_THREADS", default=1)

# A kernel in one session.
cdef struct Instance:
    void* kernel
    const OrtApi* api
    int threads

cdef struct Operator:
    OrtCustomOp op
    const char* name
    size_t inputs
    size_t outputs

cdef Operator PRODUCT, RECURRENT
cdef void* domain = NULL  # never released: the options that hold it may outlive any session
cdef object kernels = weakref.WeakValueDictionary()


def publish(Kernel kernel not None) -> int:
    """Give the number by which a node's `kernel` attribute names a kernel while it lives."""
    number = secrets.randbits(63)
    kernels[number] = kernel
    return number


cdef const char* get_name(const OrtCustomOp* op) noexcept nogil:
    return (<const Operator*>op).name


cdef const char* get_provider(const OrtCustomOp* _op) noexcept nogil:
    return "CPUExecutionProvider"


cdef size_t count_inputs(const OrtCustomOp* op) noexcept nogil:
    return (<const Operator*>op).inputs


cdef size_t count_outputs(const OrtCustomOp* op) noexcept nogil:
    return (<const Operator*>op).outputs


cdef int input_type(const OrtCustomOp* _op, size_t index) noexcept nogil:
    return INT32_ELEMENTS if index == 1 else FLOAT_ELEMENTS  # the second holds lengths, or a mask


cdef int output_type(const OrtCustomOp* _op, size_t _index) noexcept nogil:
    return FLOAT_ELEMENTS


cdef int input_characteristic(const OrtCustomOp* _op, size_t index) noexcept nogil:
    return OPTIONAL if index else REQUIRED


cdef int output_characteristic(const OrtCustomOp* op, size_t _index) noexcept nogil:
    return OPTIONAL if count_outputs(op) > 1 else REQUIRED


cdef int input_memory(const OrtCustomOp* _op, size_t _index) noexcept nogil:
    return DEFAULT_MEMORY


cdef OrtStatus create_kernel(
    const OrtCustomOp* _op, const OrtApi* api, void* info, void** result
) noexcept with gil:
    """Find the kernel that a node names, and hold it for one session."""
    cdef int64_t number
    result[0] = NULL
    cdef OrtStatus status = api.KernelInfoGetAttribute_int64(info, "kernel", &number)
    if status:
        return status
    cdef Kernel kernel = kernels.get(number)
    if kernel is None:
        return api.CreateStatus(
            ORT_FAIL, "this node's weights belonged to another seqkern session; "
            "load the original model instead"
        )
    cdef Instance* instance = <Instance*>PyMem_Malloc(sizeof(Instance))
    if instance == NULL:
        return api.CreateStatus(ORT_FAIL, "no memory for seqkern's node")
    Py_INCREF(kernel)
    instance[0], result[0] = Instance(<void*>kernel, api, POOL_THREADS.get()), instance
    return NULL


cdef void destroy_kernel(void* instance) noexcept with gil:
    if instance:
        Py_DECREF(<object>(<Instance*>instance).kernel)
        PyMem_Free(instance)


cdef void run_all(void* context, IndexTask task, void* argument, size_t count) noexcept nogil:
    """Run the engine's tasks on the session's thread pool, and wait for them."""
    cdef Call* call = <Call*>context
    check(call, call.api.KernelContext_ParallelFor(call.context, task, count, 0, argument))


cdef OrtStatus compute(void* state, void* context) noexcept nogil:
    """Run a node, with the session's threads lent to the engine."""
    cdef const Instance* instance = <Instance*>state
    cdef Call call
    cdef int i
    call.api, call.context, call.status = instance.api, context, NULL
    call.output_count = call.copy_count = 0
    cdef HostPool pool = HostPool(
        threads=instance.threads, patience=0, context=&call, run_all=run_all
    )
    cdef HostPool* before = use_host_pool(&pool)
    (<Kernel>instance.kernel).run(&call)
    use_host_pool(before)
    for i in range(call.copy_count):
        release(&call.copies[i])
    return call.status


cdef void describe(Operator* operator, const char* name, int inputs, int outputs) noexcept:
    """Fill in the table of callbacks by which ONNX Runtime knows an operator."""
    cdef OrtCustomOp* op = &operator.op
    memset(op, 0, sizeof(OrtCustomOp))
    operator.name, operator.inputs, operator.outputs = name, inputs, outputs
    op.version, op.GetName, op.GetExecutionProviderType = CUSTOM_OP_VERSION, get_name, get_provider
    op.GetInputTypeCount, op.GetOutputTypeCount = count_inputs, count_outputs
    op.GetInputType, op.GetOutputType, op.GetInputMemoryType = input_type, output_type, input_memory
    op.GetInputCharacteristic = input_characteristic
    op.GetOutputCharacteristic = output_characteristic
    op.CreateKernelV2, op.KernelDestroy, op.KernelComputeV2 = create_kernel, destroy_kernel, compute


cdef OrtStatus register(void* options, const void* base) noexcept with gil:
    """Add seqkern's domain to a session's options. The first call makes the domain."""
    cdef const OrtApi* api = (<const OrtApiBase*>base).GetApi(API_VERSION)
    cdef OrtStatus status
    if api == NULL:
        return (<const OrtApiBase*>base).GetApi(1).CreateStatus(
            ORT_FAIL, "this ONNX Runtime is too old for seqkern"
        )
    if domain == NULL:
        status = api.CreateCustomOpDomain("seqkern", &domain)
        if status == NULL:
            status = api.CustomOpDomain_Add(domain, &PRODUCT.op)
        if status == NULL:
            status = api.CustomOpDomain_Add(domain, &RECURRENT.op)
        if status:
            return status
    return api.AddCustomOpDomain(options, domain)


describe(&PRODUCT, "Product", inputs=1, outputs=1)
describe(&RECURRENT, "Recurrent", inputs=MOST_INPUTS, outputs=MOST_OUTPUTS)
registration = register
