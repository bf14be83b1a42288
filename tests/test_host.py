import pytest

from seqkern._host import cpu_quota


def mount(top, folder, controllers=None):
    """A line of mountinfo: cgroup v1 if it has controllers, else v2."""
    kind = f"cgroup cgroup rw,{controllers}" if controllers else "cgroup2 cgroup2 rw"
    return f"37 36 0:33 {top} /sys/fs/cgroup{folder} rw,relatime shared:9 - {kind}"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100_000}


CASES = {
    "v2 rounds up": ("0::/", [mount("/", "")], {"cpu.max": "150000 100000"}, 2),
    "v2 without a limit": ("0::/", [mount("/", "")], {"cpu.max": "max 100000"}, None),
    "v2 with a tighter parent": (
        "0::/a/b",
        [mount("/", "")],
        {"a/cpu.max": "300000 100000", "a/b/cpu.max": "800000 100000"},
        3,
    ),
    "v1 without a limit": ("2:cpu:/", [mount("/", "/cpu", "cpu")], v1("cpu", -1), None),
    "v1 in a container": (
        "3:cpuset:/x\n2:cpu,cpuacct:/docker/1\n0::/",
        [mount("/docker/1", "/cpu,cpuacct", "cpu,cpuacct"), mount("/", "/unified")],
        v1("cpu,cpuacct", 50_000),
        1,
    ),
    "v1 whose folder has another name": (
        "2:cpuacct,cpu:/docker/1",
        [mount("/docker/1", "/cpu,cpuacct", "cpuacct,cpu")],
        v1("cpu,cpuacct", 200_000),
        2,
    ),
    "v1 nested in a container": (
        "2:cpu:/docker/1/job/task",
        [mount("/docker/1", "/cpu", "cpu")],
        v1("cpu", 800_000) | v1("cpu/job", 300_000) | v1("cpu/job/task", -1),
        3,
    ),
    "a child that is named like an ancestor": (
        "2:cpu:/docker/1",
        [mount("/docker/1", "/cpu", "cpu")],
        v1("cpu", 400_000) | v1("cpu/docker", 100_000),
        4,
    ),
    "another group's mount": (
        "2:cpu:/a",
        [mount("/b", "/other", "cpu"), mount("/", "/cpu", "cpu")],
        v1("other", 100_000) | v1("cpu/a", 500_000),
        5,
    ),
    "escaped names": (
        r"2:cpu:/a\x2db:c/job",
        [mount(r"/a\134x2db:c", r"/my\040cpu", "cpu")],
        v1("my cpu/job", 200_000),
        2,
    ),
}


@pytest.mark.parametrize(("groups", "mounts", "files", "expected"), CASES.values(), ids=CASES)
def test_cpu_quota(tmp_path, groups, mounts, files, expected):
    table = "\n".join(["22 1 8:1 / / rw - ext4 /dev/sda1 rw", *mounts])
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, "proc/self/mountinfo": table, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cpu_quota(tmp_path) == expected


def test_a_system_without_control_groups_has_no_quota(tmp_path):
    assert cpu_quota(tmp_path) is None
