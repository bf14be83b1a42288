"""Facts about the process and machine that decide how seqkern runs."""

import ctypes
import math
from pathlib import Path

import scipy
from scipy.linalg import cython_blas


def openblas_core() -> str | None:
    """The kernels that SciPy's OpenBLAS chose, or None if it uses another BLAS."""
    # NumPy loads a second OpenBLAS, so ask through SciPy's own module.
    library = ctypes.CDLL(cython_blas.__file__)
    for name in ("scipy_openblas_get_corename", "openblas_get_corename"):
        if function := getattr(library, name, None):
            function.restype = ctypes.c_char_p
            return str(function().decode())
    return None


def blas_name() -> str:
    """The BLAS that SciPy was built against."""
    return str(scipy.show_config(mode="dicts")["Build Dependencies"]["blas"]["name"])


def cpu_quota(root: Path = Path("/")) -> int | None:
    """The tightest CPU quota on this process's control groups, in whole CPUs rounded up."""
    quotas = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A container sees its own group at the top, so every ancestor is tried.
        for path in (Path(group), *Path(group).parents):
            folder = Path(root, "sys/fs/cgroup", controllers, *path.parts[1:])
            names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            fields = " ".join(_read(folder / name) for name in names).split()
            if len(fields) == 2 and fields[0].isdigit():
                quotas.append(math.ceil(int(fields[0]) / int(fields[1])))
    return min(quotas, default=None)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
