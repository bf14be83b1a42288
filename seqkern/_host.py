"""Finds the CPU quota of the container that this process runs in."""

import math
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# From a line of mountinfo: the group at the top, the mount point, the type and the options.
_CGROUP_MOUNT = r"^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S* (\S+)$"


def cpu_quota(root: Path = Path("/")) -> int | None:
    """Find the tightest CPU quota on this process's control groups, in whole CPUs rounded up."""
    quotas = []
    for folder in _cpu_group_folders(root):
        # cgroup v2 has the first file, and v1 the other two.
        names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
        fields = " ".join(_read(folder / name) for name in names).split()
        if len(fields) == 2 and fields[0].isdigit():
            quotas.append(math.ceil(int(fields[0]) / int(fields[1])))
    return min(quotas, default=None)


def _cpu_group_folders(root: Path) -> Iterator[Path]:
    """Yield the folders of this process's CPU control groups, and of their visible ancestors."""
    groups = {}  # by the type of their file system
    memberships = _read(root / "proc/self/cgroup")
    for controllers, path in re.findall(r"^\d+:(.*?):(.*)", memberships, re.MULTILINE):
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    # Only the mount table says where a hierarchy is, and which of its groups is at the top: a
    # container sees its own there.
    mounts = _read(root / "proc/self/mountinfo")
    for *paths, kind, options in re.findall(_CGROUP_MOUNT, mounts, re.MULTILINE):
        if kind not in groups or (kind == "cgroup" and "cpu" not in options.split(",")):
            continue
        top, mount_point = map(_unescape, paths)
        if groups[kind].is_relative_to(top):
            below = groups[kind].relative_to(top)
            yield from (root / mount_point.lstrip("/") / each for each in (below, *below.parents))


def _unescape(path: str) -> str:
    """Decode a path from the mount table, which writes spaces and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
