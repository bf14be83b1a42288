"""Threads, and what seqkern chose for this machine."""

import operator
import os
import threading
from typing import Any

import numpy as np

from seqkern import _core, _fork, _host
from seqkern._loops import matmul, threads
from seqkern.recurrent import GRU

# The OpenBLAS kernels whose small-matrix path runs at the FMA peak.
_PEAK_GEMM_CORES = ("skylakex", "cooperlake", "sapphirerapids")


def set_num_threads(n: int | None) -> None:
    """Set the most threads that any one call may use, for the whole process.

    Parameters
    ----------
    n : int or None
        From 1 to 1024. None restores the default, which honours ``OMP_NUM_THREADS``,
        threadpoolctl, CPU affinity and container quotas.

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
        if not 1 <= operator.index(n) <= threads.MOST_THREADS:
            raise ValueError(f"n must be from 1 to {threads.MOST_THREADS}, not {n}")
    threads.set_threads(n or 0)


def get_num_threads() -> int:
    """Return the most threads that a call may use. Small calls use fewer.

    Examples
    --------
    >>> sk.get_num_threads() >= 1
    True
    """
    return threads.get_threads()


def info() -> dict[str, Any]:
    """Describe how seqkern runs here.

    Returns
    -------
    dict
        ``target`` is the instruction set in use, out of the ``targets`` that this CPU can run.
        ``threads`` is `get_num_threads`, and ``openmp`` is False in a serial build. ``blas`` names
        SciPy's BLAS. ``matmul`` is "blas" if that computes the GRU's products, or "tile" if
        seqkern's own register tile does. ``vnni`` says whether the integer precisions use VNNI,
        or on Arm the dot product instruction.

    Examples
    --------
    >>> sorted(sk.info())
    ['blas', 'matmul', 'openmp', 'target', 'targets', 'threads', 'vnni']
    """
    return {
        "target": _core.TARGET,
        "targets": list(_core.TARGETS),
        "threads": get_num_threads(),
        "openmp": threads.has_openmp(),
        "blas": f"OpenBLAS ({_blas_core})" if _blas_core else _host.blas_name(),
        "matmul": _matmul,
        "vnni": _core.VNNI,
    }


def _gemm_keeps_bits() -> bool:
    """Whether BLAS gives a row the same bits in any batch. No version of it promises that."""
    matmul.prefer_gemm(True)
    numbers = np.sin(np.arange(264 * 88)).reshape(264, 88) / 9
    for weight in (numbers, numbers.astype(np.float32)):
        step, rows = GRU(weight, weight).step, weight[:13]
        whole = step(rows, rows)
        if any((step(rows[-n:], rows[-n:]) != whole[-n:]).any() for n in (1, 2, 3, 5, 8)):
            return False
    return True


def _choose_matmul() -> str:
    at_peak = _core.TARGET == "avx512" and (_blas_core or "").lower() in _PEAK_GEMM_CORES
    name = os.environ.get("SEQKERN_MATMUL") or (
        "blas" if at_peak and _gemm_keeps_bits() else "tile"
    )
    if name not in ("blas", "tile"):
        raise ImportError(f"SEQKERN_MATMUL must be 'blas' or 'tile', not {name!r}")
    return name


def _before_fork() -> None:
    # libgomp's child would wait for ever on workers that the fork did not copy.
    global _pool_released
    _pool_released = threads.release_pool()


def _in_forked_child() -> None:
    threads.set_main_thread(threading.get_ident())
    if not _pool_released:
        threads.forbid_teams()


if _fork.POOL_MAY_BE_DEAD:
    threads.forbid_teams()
_blas_core = _host.openblas_core()
_matmul = _choose_matmul()
_pool_released = False
matmul.prefer_gemm(_matmul == "blas")
threads.set_main_thread(threading.main_thread().ident or 0)
if not os.environ.get("OMP_NUM_THREADS"):
    threads.cap_default(_host.cpu_quota() or threads.MOST_THREADS)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_forked_child)
