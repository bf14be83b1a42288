# Chooses the instruction set, once, at import.

import importlib
import importlib.util
import os

from cpython.pycapsule cimport PyCapsule_GetPointer
from numpy cimport NPY_FLOAT32

from seqkern._loops.platform cimport (
    cpu_has_arm_dot,
    cpu_has_avx2,
    cpu_has_avx512,
    cpu_has_avx512_vnni,
    cpu_has_avx_vnni,
)
from seqkern._simd.table cimport Kernels

TARGETS = tuple([
    name
    for name, usable in [("baseline", True), ("avx2", cpu_has_avx2()), ("avx512", cpu_has_avx512())]
    if usable and importlib.util.find_spec(f"seqkern._simd.{name}_float32")
])
TARGET = os.environ.get("SEQKERN_TARGET") or TARGETS[len(TARGETS) - 1]
if TARGET not in TARGETS:
    raise ImportError(f"SEQKERN_TARGET is {TARGET!r}, but this CPU and build can run {TARGETS}")
# VNNI, or Arm's dot product in its place, changes only the speed of the integer precisions.
VNNI = bool(
    {"avx2": cpu_has_avx_vnni(), "avx512": cpu_has_avx512_vnni()}.get(TARGET, cpu_has_arm_dot())
    and os.environ.get("SEQKERN_VNNI") != "0"
    and importlib.util.find_spec(f"seqkern._simd.{TARGET}_vnni_float32")
)


cdef const Kernels* load_kernels(str variant) except NULL:
    module = importlib.import_module(f"seqkern._simd.{TARGET}_{variant}")
    return <const Kernels*>PyCapsule_GetPointer(module.table, "seqkern.Kernels")


cdef const Kernels* KERNELS32 = load_kernels("vnni_float32" if VNNI else "float32")
cdef const Kernels* KERNELS64 = load_kernels("float64")


cdef inline const Kernels* kernels_for(int kind) noexcept:
    return KERNELS32 if kind == NPY_FLOAT32 else KERNELS64


def spin_fma(Py_ssize_t rounds):
    """Keep the float32 FMA units busy, for the benchmarks' peak. Returns the FLOP done."""
    cdef double flop
    with nogil:
        flop = KERNELS32.spin_fma(rounds)
    return flop
