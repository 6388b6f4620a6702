"""Limits are read from files that are laid out as the kernel's documentation describes."""

import math

import pytest

from mocofast.base import container
from mocofast.data.cache.room import room_on_host
from mocofast.data.parallel.workers import available_cores

GB = 10**9
LAYOUTS = {
    "version 2, with the limits on a parent": {
        "own": "0::/jobs/7/step",
        "jobs/7/memory.max": 4 * GB,
        "jobs/7/memory.current": 3 * GB,
        "jobs/7/memory.stat": f"shmem 5\nactive_file {GB // 2}\ninactive_file {3 * GB // 2}",
        "jobs/7/cpu.max": "50000 50000",
        "jobs/7/step/memory.max": "max",
        "jobs/7/step/memory.current": GB,
        "jobs/7/step/cpu.max": "max 100000",
    },
    "version 2, with a soft limit in a namespace": {
        "own": "0::/",
        "memory.max": 6 * GB,
        "memory.high": 4 * GB,
        "memory.current": GB,
        "memory.stat": "active_file 0\ninactive_file 0",
        "cpu.max": "100000 100000",
    },
    "version 1, where Docker mounts only the container's group": {
        "own": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/",
        "memory/memory.limit_in_bytes": 4 * GB,
        "memory/memory.usage_in_bytes": 3 * GB,
        "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {2 * GB}",
        "cpu/cpu.cfs_quota_us": 100000,
        "cpu/cpu.cfs_period_us": 100000,
    },
}


@pytest.fixture
def plant(tmp_path, monkeypatch):
    def write(files):
        for name, text in (files | {"meminfo": "MemAvailable: 8000000 kB"}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(container, "_GROUPS", tmp_path)
    monkeypatch.setattr(container, "_MEMBERSHIPS", tmp_path / "own")
    monkeypatch.setattr(container, "_MEMORY_INFO", tmp_path / "meminfo")
    return write


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_containers_limits_count_and_its_cached_files_do_not(plant, layout):
    plant(LAYOUTS[layout])
    assert (container.memory_limit(), container.free_memory()) == (4 * GB, 3 * GB)
    assert container.processor_quota() == available_cores() == 1
    assert room_on_host() == 2 * GB
    assert room_on_host(most_gb=100) == 2.2 * GB  # A fifth of the limit stays free.


def test_without_limits_the_machines_figures_hold(plant):
    unlimited = {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000, "memory.max": "max"}
    plant({"own": "1:cpu:/\n0::/", **unlimited})
    assert container.free_memory() == 8000000 * 1024 and container.processor_quota() == math.inf
