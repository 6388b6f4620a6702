"""How much memory and processor time this process may use.

A container or a batch scheduler sets its limits in a Linux control group. The machine's own figures
do not show them. Both versions of control groups are read, and a parent group's limit counts too.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_GROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIPS = Path("/proc/self/cgroup")
_MEMORY_INFO = Path("/proc/meminfo")
# Each entry names a control group's file with a memory limit, its file with the current usage, and
# the prefix of the rows in its `memory.stat`.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def memory_limit() -> int:
    """Return the bytes that this process and the others in its container may hold together."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([machine, *(limit for limit, _ in _memory_limits_and_usage())])


def free_memory() -> int:
    """Return the bytes that can still be allocated without swapping and without being killed."""
    machine = 1024 * _table(_MEMORY_INFO)["MemAvailable:"]
    return min([machine, *(limit - used for limit, used in _memory_limits_and_usage())])


def processor_quota() -> float:
    """Return how many cores' worth of time the container gets. With no quota it is infinite."""
    quotas = [math.inf]
    for group in _own_groups("cpu"):
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            with suppress(OSError, ValueError):  # With no quota, a file says "max" or -1.
                quota, period = (int(n) for name in names for n in _words(group / name))
                quotas.append(quota / period if quota > 0 else math.inf)
    return min(quotas)


def _memory_limits_and_usage() -> Iterator[tuple[int, int]]:
    """Yield (limit, usage) in bytes for each control-group memory limit on this process.

    The usage leaves out cached files, which the kernel drops when it needs the room.
    """
    for group in _own_groups("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # With no limit, the file says "max".
                limit, used = (int(_words(group / name)[0]) for name in (limit_file, usage_file))
                rows = _table(group / "memory.stat")
                files = (rows.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
                yield limit, used - sum(files)


def _own_groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's control group and of its parents."""
    with suppress(OSError):
        for line in _MEMBERSHIPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            # Control groups v2 have one tree, and name no controller. Version 1 has a separate tree
            # for each controller.
            if not controllers or controller in controllers.split(","):
                tree, path = _GROUPS / (controllers and controller), Path(group.lstrip("/"))
                yield from (tree / each for each in (path, *path.parents))


def _words(file: Path) -> list[str]:
    return file.read_text().split()


def _table(file: Path) -> dict[str, int]:
    """Parse a file whose lines each start with a name and an integer, such as `/proc/meminfo`."""
    rows = map(str.split, file.read_text().splitlines())
    return {name: int(value) for name, value, *_ in rows}
