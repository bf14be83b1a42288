"""Finds out whether a fork may have left this process an OpenMP pool without its threads.

It is imported before anything that could load an OpenMP runtime for seqkern's own use.
"""

from pathlib import Path

# Linux's PF_FORKNOEXEC, in the seventh field after the command's name.
_FORKED_WITHOUT_EXEC = 0x40


def _may_have_inherited_a_pool() -> bool:
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        # The other runtimes recover from a fork by themselves.
        return bool(int(flags) & _FORKED_WITHOUT_EXEC) and (
            b"/libgomp" in Path("/proc/self/maps").read_bytes()
        )
    except OSError:
        return False


POOL_MAY_BE_DEAD = _may_have_inherited_a_pool()
