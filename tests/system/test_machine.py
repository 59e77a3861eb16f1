import os

import pytest

from outrider.system.machine import available_memory, usable_cores


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A root folder with these cgroup files, with 12 cores allowed."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)), raising=False)

    def build(membership, files):
        contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in (contents | {"proc/self/cgroup": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return build


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("", {}, 12),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 12),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/a/b\n", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("4:cpu,cpuacct:/x\n", {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, 4),
        ("4:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 12),
    ],
)
def test_cores_respect_affinity_and_quota(machine, membership, files, cores):
    assert usable_cores(machine(membership, files)) == cores


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/\n", {"memory.max": "9000\n", "memory.stat": "anon 2000\nfile 6000\n"}),
        (
            "7:memory:/\n",
            {"memory/memory.limit_in_bytes": "9000", "memory/memory.stat": "total_rss 2000"},
        ),
    ],
)
def test_memory_respects_the_containers_limit(machine, membership, files):
    assert available_memory(machine(membership, files)) == 7000
