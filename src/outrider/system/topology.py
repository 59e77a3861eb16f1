"""The processor's cores: which of them are physical and fast, and which memory is near them."""

import ctypes
import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from outrider.system.arrays import ByteArray

# Fewer fast cores than this cannot use the memory's bandwidth, and do better with the others' help.
_ENOUGH_FAST_CORES = 4
# ARM's middle cores have about 0.8 of the top capacity, and its little ones under 0.5.
_FAST_CAPACITY = 0.6
_MOVE_PAGES_SYSCALLS, _MPOL_MF_MOVE = {"x86_64": 279, "aarch64": 239}, 2


class NumaNode(NamedTuple):
    number: int
    cpus: frozenset[int]


def fast_cores(root: Path = Path("/")) -> int:
    """Count the physical cores that this process may run on, without the efficiency cores."""
    if sys.platform == "darwin":
        fast, every = int(sysctl("hw.perflevel0.physicalcpu") or 0), psutil.cpu_count(logical=False)
    else:
        allowed = os.sched_getaffinity(0)
        fast, every = (_cores(root, cpus) for cpus in (_fast_cpus(root, allowed), allowed))
    return fast if fast >= _ENOUGH_FAST_CORES else every or 1


def numa_nodes(root: Path = Path("/")) -> list[NumaNode]:
    """List the NUMA nodes in which this process may run, each with the CPUs that it may use."""
    nodes: list[NumaNode] = []
    if sys.platform == "linux":
        for path in root.glob("sys/devices/system/node/node[0-9]*"):
            if cpus := _cpu_list(path / "cpulist") & os.sched_getaffinity(0):
                nodes.append(NumaNode(int(path.name[4:]), cpus))
    return sorted(nodes)


def move_to_node(data: ByteArray, node: int) -> bool:
    """Ask Linux to move memory to a NUMA node, and say whether it agreed. No address changes."""
    if not (syscall := _MOVE_PAGES_SYSCALLS.get(platform.machine())):
        return False
    start, page = data.ctypes.data, os.sysconf("SC_PAGESIZE")
    pages = np.arange(start - start % page, start + data.size, page, dtype=np.uint64)
    nodes, statuses = np.full((2, len(pages)), node, np.intc)
    arrays = (array.ctypes.data for array in (pages, nodes, statuses))
    words = map(ctypes.c_long, (syscall, 0, len(pages), *arrays, _MPOL_MF_MOVE))
    return bool(ctypes.CDLL(None).syscall(*words) >= 0)


def sysctl(name: str) -> str:
    """Return one of macOS's facts about the machine, or "" if it has none by that name."""
    command = ["/usr/sbin/sysctl", "-n", name]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def kernel_text(path: Path) -> str:
    """Read a file of /proc or /sys. One that this system lacks is empty."""
    try:
        return path.read_text()
    except OSError:
        return ""


def _cores(root: Path, cpus: set[int]) -> int:
    folders = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}/topology" for cpu in cpus}
    return len({_cpu_list(at / "thread_siblings_list") or cpu for cpu, at in folders.items()})


def _fast_cpus(root: Path, cpus: set[int]) -> set[int]:
    if intel_performance_cores := _cpu_list(root / "sys/devices/cpu_core/cpus"):
        return cpus & intel_performance_cores
    capacities = {
        cpu: int(kernel_text(root / f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity") or 0)
        for cpu in cpus
    }
    least = _FAST_CAPACITY * max(capacities.values())
    return {cpu for cpu, capacity in capacities.items() if capacity >= least}


def _cpu_list(path: Path) -> frozenset[int]:
    """Read a list such as "0-3,8"."""
    runs = (run.split("-") for run in kernel_text(path).strip().split(",") if run)
    return frozenset(cpu for run in runs for cpu in range(int(run[0]), int(run[-1]) + 1))
