"""Finds the cores and memory that this process may really use, inside a container too."""

import platform
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from outrider.system.topology import fast_cores, kernel_text, sysctl


def usable_cores(root: Path = Path("/")) -> int:
    """Return the number of fast physical cores within the cgroup's quota, and at least one."""
    limits: list[float] = [fast_cores(root)]
    for group in _cgroups(root, "cpu"):
        version_1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        match _words(group / "cpu.max") or version_1:
            case [quota, period] if quota.isdigit():
                limits.append(int(quota) / int(period))
    return max(1, int(min(limits)))


def available_memory(root: Path = Path("/")) -> int:
    """Return the bytes that can still be used without swapping or passing a limit."""
    limits = [psutil.virtual_memory().available, *_left_by_ulimit()]
    for group in _cgroups(root, "memory"):
        match _words(group / "memory.max") or _words(group / "memory.limit_in_bytes"):
            case [limit] if limit.isdigit():
                words = _words(group / "memory.stat")
                usage = dict(zip(words[::2], words[1::2], strict=False))
                # Cached files are left out: the kernel drops them when we need the room.
                limits.append(int(limit) - int(usage.get("anon") or usage.get("total_rss") or 0))
    return max(0, min(limits))


def processor_name() -> str:
    if sys.platform == "darwin":
        return sysctl("machdep.cpu.brand_string")
    for line in kernel_text(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _left_by_ulimit() -> list[int]:
    left: list[int] = []
    if sys.platform == "linux":
        process = psutil.Process()
        usage = process.memory_info()
        for kind, used in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
            limit, _ = process.rlimit(kind)
            if limit != psutil.RLIM_INFINITY:
                left.append(limit - used)
    return left


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors, any of which may set the limit."""
    for line in kernel_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / ancestor for ancestor in (group, *group.parents))


def _words(path: Path) -> list[str]:
    return kernel_text(path).split()
