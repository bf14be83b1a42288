"""The entry to the compiled code: it picks the instruction set, and gathers the bindings."""

import importlib
import importlib.util
import os

from cpython.pycapsule cimport PyCapsule_GetPointer

from seqkern._bind.arguments import *  # no-cython-lint
from seqkern._bind.bitcode import *  # no-cython-lint
from seqkern._bind.borrowed import *  # no-cython-lint
from seqkern._bind.cells import *  # no-cython-lint
from seqkern._bind.concat import *  # no-cython-lint
from seqkern._bind.crf import *  # no-cython-lint
from seqkern._bind.dense import *  # no-cython-lint
from seqkern._bind.frames import *  # no-cython-lint
from seqkern._bind.indexing import *  # no-cython-lint
from seqkern._bind.layout import *  # no-cython-lint
from seqkern._bind.offsets import *  # no-cython-lint
from seqkern._bind.optim import *  # no-cython-lint
from seqkern._bind.paddle import *  # no-cython-lint
from seqkern._bind.paths import *  # no-cython-lint
from seqkern._bind.plans import *  # no-cython-lint
from seqkern._bind.pooling import *  # no-cython-lint
from seqkern._bind.recurrent import *  # no-cython-lint
from seqkern._bind.softmax import *  # no-cython-lint
from seqkern._bind.tape import *  # no-cython-lint
from seqkern._bind.trees import *  # no-cython-lint

from seqkern._base.platform cimport (
    cpu_has_arm_dot,
    cpu_has_avx2,
    cpu_has_avx512,
    cpu_has_avx512_vnni,
    cpu_has_avx_vnni,
)
from seqkern._bind cimport arguments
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


arguments.KERNELS32 = load_kernels("vnni_float32" if VNNI else "float32")
arguments.KERNELS64 = load_kernels("float64")
HAS_VECTORS = arguments.KERNELS32.vlen > 1
