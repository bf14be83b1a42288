"""Views tensors as arrays and arrays as tensors, with no copy, through DLPack.

It uses DLPack's C interface if PyTorch has it, since a frozen layer's step is mostly these calls.
"""

import torch
from torch.utils.dlpack import to_dlpack

from seqkern.torch._internals import is_lazy_zero

cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from cpython.ref cimport Py_DECREF, Py_INCREF, PyObject
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport free, malloc
from numpy cimport ndarray, npy_intp

cnp.import_array()


cdef extern from "Python.h":
    bint Py_IsInitialized() nogil

# DLPack's layouts.
cdef struct DLTensor:  # also the first field of the struct in a "dltensor" capsule
    char* data
    int32_t device_type, device_id
    int32_t ndim
    uint8_t type_code, bits
    uint16_t lanes  # DLPack's name for the elements in one item
    int64_t* shape
    int64_t* strides  # in elements; NULL for C order
    uint64_t byte_offset

cdef struct DLManagedTensor:  # DLPack's DLManagedTensorVersioned
    uint32_t major_version, minor_version
    void* owner
    void (*release)(DLManagedTensor* tensor) noexcept nogil
    uint64_t flags
    DLTensor tensor

cdef struct DLExchange:  # the start of the C interface's table of functions
    uint32_t major_version, minor_version
    void* unused[3]
    int (*adopt)(DLManagedTensor* tensor, PyObject** result) except -1
    int (*describe)(void* tensor, DLTensor* description) except -1

cdef enum:
    DL_CPU = 1
    DL_INT = 0
    DL_FLOAT = 2
    MOST_AXES = 32

# No tensor begins this many bytes into its storage, and most real addresses are higher.
cdef uint64_t LARGEST_OFFSET = 1ULL << 40


cdef const DLExchange* find_exchange() except? NULL:
    """Get PyTorch's table of DLPack functions, or NULL if it has none that we can use."""
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if not PyCapsule_IsValid(capsule, "dlpack_exchange_api"):
        return NULL
    cdef DLExchange* found = <DLExchange*>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
    return found if found.major_version == 1 and found.describe else NULL


cdef const DLExchange* exchange = find_exchange()


cdef ndarray view_described(const DLTensor* tensor, original, owner):
    """View the memory that `tensor` describes. `original` is the Tensor; `owner` keeps it alive."""
    cdef npy_intp shape[MOST_AXES]
    cdef npy_intp strides[MOST_AXES]
    cdef int kind, i
    if tensor.type_code == DL_FLOAT and tensor.bits in (32, 64):
        kind = cnp.NPY_FLOAT32 if tensor.bits == 32 else cnp.NPY_FLOAT64
    elif tensor.type_code == DL_INT and tensor.bits == 64:
        kind = cnp.NPY_INT64
    else:
        raise TypeError("a tensor must hold float32, float64 or int64")
    if tensor.device_type != DL_CPU or tensor.ndim > MOST_AXES:
        raise ValueError(f"a tensor must be on the CPU, and have at most {<int>MOST_AXES} axes")
    for i in range(tensor.ndim):
        shape[i] = tensor.shape[i]
        strides[i] = tensor.strides[i] * (tensor.bits // 8) if tensor.strides else 0
    if cnp.PyArray_MultiplyList(shape, tensor.ndim) == 0:
        return cnp.PyArray_EMPTY(tensor.ndim, shape, kind, False)
    # If the storage was freed, the address is just the tensor's offset. storage_offset() is slow,
    # so it is called only for a low address.
    cdef size_t address = <size_t>tensor.data + tensor.byte_offset
    if address < LARGEST_OFFSET and address == original.storage_offset() * (tensor.bits // 8):
        raise ValueError("a tensor has elements but no memory; was its storage freed?")
    cdef ndarray array = cnp.PyArray_New(
        ndarray, tensor.ndim, shape, kind, &strides[0] if tensor.strides else NULL,
        <void*>address, 0, cnp.NPY_ARRAY_WRITEABLE, None,
    )
    cnp.set_array_base(array, owner)
    return array


cdef ndarray view(tensor):
    cdef DLTensor description
    if exchange:
        exchange.describe(<void*>tensor, &description)
        return view_described(&description, tensor, tensor)
    # The capsule is never marked as used, so it goes on owning the tensor, as the array's base.
    capsule = to_dlpack(tensor)
    return view_described(<DLTensor*>PyCapsule_GetPointer(capsule, "dltensor"), tensor, capsule)


cpdef as_array(tensor):
    """View a CPU tensor of float32, float64 or int64 for the time of one call.

    Tensor.numpy() would forbid resizing the tensor for good, and np.from_dlpack is slow.
    """
    if tensor is None:
        return None
    # The memory of a lazily negated tensor does not hold its values, and a lazy zero has none.
    try:
        return view(tensor.clone() if tensor.is_neg() else tensor)
    except (RuntimeError, ValueError):
        if not is_lazy_zero(tensor):
            raise
    return view(tensor.clone())


def as_arrays(tensors):
    return [as_array(tensor) for tensor in tensors]


cdef void release_array(DLManagedTensor* lent) noexcept nogil:
    """Drop the array behind a tensor from as_tensor(). PyTorch may call this on any thread."""
    if Py_IsInitialized():
        with gil:
            Py_DECREF(<object>lent.owner)
    free(lent)


cdef object as_tensor(ndarray array):
    """Make a tensor that shares an array of floats."""
    if exchange == NULL:
        return torch.from_numpy(array)
    cdef int axes = array.ndim, size = cnp.PyArray_ITEMSIZE(array), i
    cdef DLManagedTensor* lent = <DLManagedTensor*>malloc(
        sizeof(DLManagedTensor) + 2 * axes * sizeof(int64_t)
    )
    if lent == NULL:
        raise MemoryError()
    cdef int64_t* shape = <int64_t*>(lent + 1)
    for i in range(axes):
        shape[i], shape[axes + i] = array.shape[i], array.strides[i] // size
    lent[0] = DLManagedTensor(
        major_version=1, minor_version=0, owner=<void*>array, release=release_array, flags=0,
        tensor=DLTensor(
            data=cnp.PyArray_BYTES(array), device_type=DL_CPU, device_id=0, ndim=axes,
            type_code=DL_FLOAT, bits=8 * size, lanes=1, shape=shape, strides=shape + axes,
            byte_offset=0,
        ),
    )
    Py_INCREF(array)
    cdef PyObject* made
    exchange.adopt(lent, &made)
    tensor = <object>made
    Py_DECREF(tensor)  # the reference that adopt() gave
    return tensor
