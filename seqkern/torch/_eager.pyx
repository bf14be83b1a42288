"""The parts of a call that are repeated for each tensor, and the short way through a frozen layer.

A step takes a few microseconds, which the same lines in Python would double.
"""

import torch
from torch.autograd import forward_ad

from seqkern import _core

cimport cython
cimport numpy as cnp
from numpy cimport ndarray

cnp.import_array()

cdef object Tensor = torch.Tensor
cdef object from_numpy = torch.from_numpy, to_dlpack = torch._C._to_dlpack
cdef object view_dlpack = _core.view_dlpack
# Unlike data_ptr(), neither counts as a write. The first is quicker, but only recent.
cdef object data_address = getattr(Tensor, "const_data_ptr", torch._C._data_address)
cdef object grad_enabled = torch.is_grad_enabled
cdef object any_autocast = torch._C._is_any_autocast_enabled
cdef object tracing_state = torch._C._get_tracing_state
cdef object dispatch_modes = torch._C._len_torch_dispatch_stack
cdef object transforms_active = torch._C._are_functorch_transforms_active
cdef object key_included = torch._C._dispatch_tls_is_dispatch_key_included
cdef object function_modes = torch._C._len_torch_function_stack
cdef object NEW_AXIS = None
cdef object PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


cpdef bint is_recording() except -1:
    # A mode that records before dispatch comes with a function mode, which is quicker to ask for.
    return tracing_state() or dispatch_modes() or function_modes() and key_included(PRE_DISPATCH)


cpdef bint is_transformed() except -1:
    return transforms_active() or forward_ad._current_level >= 0


cpdef as_array(tensor):
    """A view for the time of one call. Tensor.numpy() would forbid resizing the tensor for good."""
    if tensor is None:
        return None
    if tensor.is_neg() or tensor._is_zerotensor():  # their memory does not hold their values
        tensor = tensor.clone()
    return view_dlpack(to_dlpack(tensor))


def as_arrays(tensors):
    return [as_array(tensor) for tensor in tensors]


@cython.final
cdef class Snapshot:
    """A model made from some weights, and the means to see that they have not changed since.

    Each weight shares its memory, copy-on-write, with one of `copies`. So PyTorch moves it to a new
    address before any write, even one through `.data`, which no version counter sees.
    """

    cdef readonly object model
    cdef readonly list copies
    cdef readonly bint watched  # if not, only a comparison with `copies` can tell
    cdef list names, weights, layouts, addresses
    cdef object run, final_state
    cdef int kind  # of the arrays that the short way takes

    def __init__(self, model, engine, list names, list weights, list copies, bint watched):
        self.model, self.names, self.weights, self.copies = model, names, weights, copies
        self.watched, self.run = watched, engine.run
        self.final_state = getattr(engine, "final_state", None)
        self.addresses = [None if w is None else data_address(w) for w in weights]
        # A matrix can also change by becoming another view of its memory, such as its transpose.
        self.layouts = [layout_of(w) if w is not None and w.dim() > 1 else None for w in weights]
        same_type = weights[0].dtype == getattr(torch, model.dtype.name)
        self.kind = model.dtype.num if same_type else cnp.NPY_NOTYPE

    cpdef bint is_of(self, list weights) except -1:
        cdef Py_ssize_t i
        if not self.watched or len(weights) != len(self.weights):
            return False
        for i, weight in enumerate(weights):
            if weight is None or self.weights[i] is None:
                if weight is not self.weights[i]:
                    return False
            elif data_address(weight) != self.addresses[i] or (
                self.layouts[i] is not None and layout_of(weight) != self.layouts[i]
            ):
                return False
        return True

    cdef bint can_serve(self, dict parameters, bint differentiating) except -1:
        if is_recording() or is_transformed() or any_autocast():
            return False
        cdef Py_ssize_t i
        for i, weight in enumerate(self.weights):
            if parameters.get(self.names[i]) is not weight or (
                differentiating and weight is not None and weight.requires_grad
            ):
                return False
        return self.is_of(self.weights)

    cdef ndarray read(self, tensor, bint differentiating):
        """None for any tensor that the long way must look at."""
        if type(tensor) is not Tensor or tensor.is_neg() or (
            differentiating and tensor.requires_grad
        ):
            return None
        cdef ndarray array
        try:
            array = view_dlpack(to_dlpack(tensor))
        except (BufferError, RuntimeError, TypeError, ValueError):  # another device, layout or type
            return None
        return array if cnp.PyArray_TYPE(array) == self.kind and cnp.PyArray_SIZE(array) else None

    cdef list read_call(self, dict parameters, x, state, bint pair):
        """x and the state's arrays, which all have the same number of axes, or None."""
        cdef bint differentiating = grad_enabled()
        if not self.can_serve(parameters, differentiating):
            return None
        cdef ndarray first = self.read(x, differentiating), part
        if first is None or state is not None and pair and type(state) is not tuple:
            return None
        cdef list arrays = [first]
        if state is None:
            return arrays
        for tensor in state if pair else [state]:
            part = self.read(tensor, differentiating)
            if part is None or part.ndim != first.ndim:
                return None
            arrays.append(part)
        return arrays if len(arrays) == 2 + pair else None

    # These return None where the long way is needed, which also raises PyTorch's own errors.

    def call_linear(self, dict parameters, x):
        cdef list arrays = self.read_call(parameters, x, None, False)
        try:
            return None if arrays is None else from_numpy(self.run(arrays[0], None))
        except ValueError:
            return None

    def call_layers(self, dict parameters, x, state, bint pair, bint batch_first):
        cdef list arrays = self.read_call(parameters, x, state, pair)
        if arrays is None:
            return None
        cdef ndarray rows = arrays[0]
        batch_first &= rows.ndim == 3
        if batch_first:
            rows = cnp.PyArray_SwapAxes(rows, 0, 1)
        try:
            y, final = self.run(rows, None, state_in(arrays), None)
        except ValueError:
            return None
        y = from_numpy(cnp.PyArray_SwapAxes(y, 0, 1) if batch_first else y)
        return y, (from_numpy(final[0]), from_numpy(final[1])) if pair else from_numpy(final)

    def call_cell(self, dict parameters, x, state, bint pair):
        cdef list arrays = self.read_call(parameters, x, state, pair)
        if arrays is None:
            return None
        arrays = [array[NEW_AXIS] for array in arrays]  # one step, of one layer
        try:
            final = self.final_state(arrays[0], None, state_in(arrays))
        except ValueError:
            return None
        return (from_numpy(final[0][0]), from_numpy(final[1][0])) if pair else from_numpy(final[0])


cdef Py_ssize_t layout_of(matrix) except? -1:
    """Changes if it is transposed or cut. Reading the shape and strides takes twice as long."""
    return 2 * <Py_ssize_t>matrix.numel() + <bint>matrix.is_contiguous()


cdef object state_in(list arrays):
    return None if len(arrays) == 1 else arrays[1] if len(arrays) == 2 else (arrays[1], arrays[2])
