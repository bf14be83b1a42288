# Declares the part of ONNX Runtime's C API that the operators use. Its wheel has no header, but its
# tables only grow at their end, so entries are declared by position. They keep the header's names.

from libc.stdint cimport int64_t, uint32_t

cdef enum:
    API_VERSION = 19  # of the oldest ONNX Runtime that we take; it has every entry below
    CUSTOM_OP_VERSION = 16  # the first whose kernels return a status, and where OrtCustomOp ends
    ORT_FAIL = 1
    ORT_INVALID_ARGUMENT = 2
    FLOAT_ELEMENTS = 1
    INT32_ELEMENTS = 6
    REQUIRED = 0
    OPTIONAL = 1
    DEFAULT_MEMORY = 0

# NULL means success.
ctypedef void* OrtStatus

# Each `from_N` skips the unused entries that begin at position N.
cdef struct OrtApi:
    OrtStatus (*CreateStatus)(int code, const char* message) noexcept nogil
    void* from_1[25]
    OrtStatus (*CreateCustomOpDomain)(const char* name, void** domain) noexcept nogil
    OrtStatus (*CustomOpDomain_Add)(void* domain, const OrtCustomOp* op) noexcept nogil
    OrtStatus (*AddCustomOpDomain)(void* options, void* domain) noexcept nogil
    void* from_29[22]
    OrtStatus (*GetTensorMutableData)(void* value, void** data) noexcept nogil
    void* from_52[9]
    OrtStatus (*GetDimensionsCount)(void* shape, size_t* count) noexcept nogil
    OrtStatus (*GetDimensions)(void* shape, int64_t* dims, size_t count) noexcept nogil
    void* from_63[2]
    OrtStatus (*GetTensorTypeAndShape)(void* value, void** shape) noexcept nogil
    void* from_66[20]
    OrtStatus (*KernelInfoGetAttribute_int64)(
        void* info, const char* name, int64_t* value
    ) noexcept nogil
    void* from_87[3]
    OrtStatus (*KernelContext_GetInput)(void* context, size_t index, void** value) noexcept nogil
    OrtStatus (*KernelContext_GetOutput)(
        void* context, size_t index, const int64_t* dims, size_t count, void** value
    ) noexcept nogil
    void* from_92[7]
    void (*ReleaseTensorTypeAndShapeInfo)(void* shape) noexcept nogil
    void* from_100[174]
    OrtStatus (*KernelContext_ParallelFor)(
        void* context, void (*task)(void*, size_t) noexcept nogil, size_t count, size_t batches,
        void* argument,
    ) noexcept nogil

cdef struct OrtApiBase:
    const OrtApi* (*GetApi)(uint32_t version) noexcept nogil

cdef struct OrtCustomOp:
    uint32_t version
    void* CreateKernel
    const char* (*GetName)(const OrtCustomOp* op) noexcept nogil
    const char* (*GetExecutionProviderType)(const OrtCustomOp* op) noexcept nogil
    int (*GetInputType)(const OrtCustomOp* op, size_t index) noexcept nogil
    size_t (*GetInputTypeCount)(const OrtCustomOp* op) noexcept nogil
    int (*GetOutputType)(const OrtCustomOp* op, size_t index) noexcept nogil
    size_t (*GetOutputTypeCount)(const OrtCustomOp* op) noexcept nogil
    void* KernelCompute
    void (*KernelDestroy)(void* kernel) noexcept nogil
    int (*GetInputCharacteristic)(const OrtCustomOp* op, size_t index) noexcept nogil
    int (*GetOutputCharacteristic)(const OrtCustomOp* op, size_t index) noexcept nogil
    int (*GetInputMemoryType)(const OrtCustomOp* op, size_t index) noexcept nogil
    void* for_variadic_operators[4]
    OrtStatus (*CreateKernelV2)(
        const OrtCustomOp* op, const OrtApi* api, void* info, void** kernel
    ) noexcept nogil
    OrtStatus (*KernelComputeV2)(void* kernel, void* context) noexcept nogil
