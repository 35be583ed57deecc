"""How much more of the host's memory this process may take.

A container or a SLURM job sees the whole machine's free memory, and is killed without a word at its own limit.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

# By the controller's name in /proc/self/cgroup, which is empty in version 2: the files of the limit and of
# the usage, and the prefix of the statistics that include the group's children.
CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def available(root: Path = Path("/")) -> int:
    """The least that the machine, the process's limits and its control groups leave."""
    return max(0, min([psutil.virtual_memory().available, *_under_ulimits(), *_under_cgroups(root)]))


def _under_ulimits() -> Iterator[int]:
    if not psutil.LINUX:
        return
    process = psutil.Process()
    used = process.memory_info()
    for resource, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
        if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
            yield limit - taken


def _under_cgroups(root: Path) -> Iterator[int]:
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller in CGROUP_FILES:
            group = PurePosixPath(path.lstrip("/"))
            for level in (group, *group.parents):
                with suppress(OSError, ValueError):  # this level is hidden from us, or its limit is "max"
                    yield _left_in(root / "sys/fs/cgroup" / controller / level, *CGROUP_FILES[controller])


def _left_in(group: Path, limit: str, usage: str, prefix: str) -> int:
    """Cached files count as usage, but the kernel drops them before it kills anything."""
    statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    cached = sum(int(statistics.get(prefix + kind, 0)) for kind in ("active_file", "inactive_file"))
    return int((group / limit).read_text()) - int((group / usage).read_text()) + cached
