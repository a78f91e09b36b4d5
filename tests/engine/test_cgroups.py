"""The default memory limit and thread count, in a process that sees a made-up /proc and /sys."""

import os

import pytest

from tests.support.core import machine

REPORT = """
from paddle_fast.engine import _core
print(*map(_core.describe().get, ["PADDLE_FAST_MAX_MEGABYTES", "threads"]))
"""
INSTALLED = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") // 10**6
V2 = "30 20 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1_UNLIMITED = 9223372036854771712


def v1(top):
    return "\n".join(
        f"31 20 0:27 {top} /sys/fs/cgroup/{name} ro - cgroup cgroup rw,{name}"
        for name in ("cpuset", "cpu,cpuacct", "memory")
    )


# The process's groups, the mounts, the files in /sys/fs/cgroup, and the megabytes and cores.
TREES = {
    "no cgroups": ("", "", {}, INSTALLED, 2),
    "v2 without limits": ("0::/", V2, {"memory.max": "max", "cpu.max": "max 100000"}, INSTALLED, 2),
    "v2 container": ("0::/", V2, {"memory.max": 3 * 10**8, "cpu.max": "150000 100000"}, 300, 2),
    "v2 nested": (
        "0::/a/b:c/d",
        V2,
        {
            "a/memory.max": 5 * 10**8,
            "a/cpu.max": "50000 100000",
            "a/b:c/memory.max": 2 * 10**8,
            "a/b:c/d/memory.max": 4 * 10**8,
            "a/b:c/d/cpu.max": "400000 100000",
            "a/other/memory.max": 10**8,
        },
        200,
        1,
    ),
    "v1 beside v2": (
        "4:memory:/a/b\n3:cpuset:/other\n2:cpu,cpuacct:/c/d\n0::/",
        v1("/") + "\n" + V2.replace("/cgroup rw", "/cgroup/unified rw"),
        {
            "memory/a/memory.limit_in_bytes": 6 * 10**8,
            "memory/a/b/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/other/memory.limit_in_bytes": 10**8,
            "cpu,cpuacct/c/cpu.cfs_quota_us": 100000,
            "cpu,cpuacct/c/cpu.cfs_period_us": 100000,
            "cpu,cpuacct/c/d/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/c/d/cpu.cfs_period_us": 100000,
        },
        600,
        1,
    ),
    "v1 container under a hidden limit": (
        "4:memory:/pod/a\\x2db\n2:cpu,cpuacct:/pod/a\\x2db/job",
        v1("/pod/a\\134x2db"),
        {
            "memory/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/memory.stat": f"cache 0\nhierarchical_memory_limit {7 * 10**8}\nrss 5",
            "cpu,cpuacct/job/cpu.cfs_quota_us": 20000,
            "cpu,cpuacct/job/cpu.cfs_period_us": 50000,
        },
        700,
        1,
    ),
    "another's mount": (
        "4:memory:/ab",
        v1("/a"),
        {"memory/memory.limit_in_bytes": 1},
        INSTALLED,
        2,
    ),
}


@pytest.mark.parametrize("name", TREES)
def test_the_defaults_are_the_least_of_every_limit(tmp_path, name):
    groups, mounts, limits, megabytes, cores = TREES[name]
    files = {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts}
    files |= {f"sys/fs/cgroup/{path}": text for path, text in limits.items()}
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")
    settings = {"PADDLE_FAST_THREADS": "2", "PADDLE_FAST_MAX_MEGABYTES": ""}
    found = machine.run(tmp_path, "-c", REPORT, **settings).split()
    assert list(map(int, found)) == [megabytes, cores]
