"""Threads, and what seqkern chose for this machine."""

import operator
import os
import re
import warnings
from typing import Any

from seqkern import _core, _fork, _host
from seqkern._base import parallel, signals, thread_pool
from seqkern._engine.linear import matrix

NO_VECTORS = (
    "this seqkern was built by MSVC, which has no vector types: it is several times slower, and "
    "its ONNX session replaces nothing. Install a wheel, or add Visual Studio's 'C++ Clang "
    "Compiler for Windows' and install seqkern again"
)


def set_num_threads(n: int | None) -> None:
    """Set the most threads that any one call may use, for the whole process.

    Parameters
    ----------
    n : int or None
        From 1 to 1024. None restores the default, which honours ``OMP_NUM_THREADS``,
        CPU affinity, container quotas and, with OpenMP, threadpoolctl.

    Examples
    --------
    >>> sk.set_num_threads(1)
    >>> sk.get_num_threads()
    1
    >>> sk.set_num_threads(None)
    """
    if n is not None:
        if isinstance(n, bool) or not hasattr(n, "__index__"):
            raise TypeError(f"n must be an integer or None, not {n!r}")
        if not 1 <= operator.index(n) <= parallel.MOST_THREADS:
            raise ValueError(f"n must be from 1 to {parallel.MOST_THREADS}, not {n}")
    parallel.set_threads(n or 0)


def get_num_threads() -> int:
    """Return the most threads that a call may use. Small calls use fewer.

    Examples
    --------
    >>> sk.get_num_threads() >= 1
    True
    """
    return parallel.get_threads()


def info() -> dict[str, Any]:
    """Describe how seqkern runs here.

    Returns
    -------
    dict
        ``target`` is the instruction set in use, out of the ``targets`` that this CPU can run.
        ``threads`` is `get_num_threads`, and ``openmp`` is False if they are seqkern's own.
        ``blas`` names SciPy's BLAS. ``matmul`` is "tile" if seqkern's own register tile
        multiplies prepared weights, or "blas" if that does. ``vnni`` says whether the integer
        precisions use VNNI, or on Arm the dot product instruction.

    Examples
    --------
    >>> sorted(sk.info())
    ['blas', 'matmul', 'openmp', 'target', 'targets', 'threads', 'vnni']
    """
    from seqkern._engine.linear.blas import blas_name  # it imports SciPy, which is slow

    return {
        "target": _core.TARGET,
        "targets": list(_core.TARGETS),
        "threads": get_num_threads(),
        "openmp": parallel.has_openmp(),
        "blas": blas_name(),
        "matmul": _matmul,
        "vnni": _core.VNNI,
    }


def _choose_matmul() -> str:
    name = os.environ.get("SEQKERN_MATMUL") or ("tile" if _core.HAS_VECTORS else "blas")
    if name not in ("blas", "tile"):
        raise ImportError(f"SEQKERN_MATMUL must be 'blas' or 'tile', not {name!r}")
    return name


def _before_fork() -> None:
    # libgomp's child would wait for ever on workers that the fork did not copy.
    global _pool_released
    _pool_released = parallel.release_pool()


def _in_forked_child() -> None:
    signals.adopt_main_thread()
    thread_pool.forget_workers()
    if not _pool_released:
        parallel.forbid_teams()


if _fork.POOL_MAY_BE_DEAD:
    parallel.forbid_teams()
_matmul = _choose_matmul()
_pool_released = False
if _matmul == "blas":
    matrix.use_only_blas()
# Read OMP_NUM_THREADS as OpenMP does: of a list only the first number counts here, since the rest
# are for nested regions, and a malformed value is ignored.
if _asked := re.match(r"\s*([1-9][0-9]*)\s*(,|$)", os.environ.get("OMP_NUM_THREADS", "")):
    parallel.set_pool_default(min(int(_asked[1]), parallel.MOST_THREADS))
else:
    parallel.cap_default(_host.cpu_quota() or parallel.MOST_THREADS)
if not _core.HAS_VECTORS:
    warnings.warn(NO_VECTORS, RuntimeWarning, stacklevel=1)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_forked_child)
