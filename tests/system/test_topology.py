import os
import sys

import numpy as np
import psutil
import pytest

from outrider.system import machine, topology
from outrider.system.topology import NumaNode, fast_cores, move_to_node, numa_nodes

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's files")


def hyperthreads(pairs):
    name = "system/cpu/cpu{}/topology/thread_siblings_list"
    return {name.format(cpu): f"{pair[0]},{pair[-1]}\n" for pair in pairs for cpu in pair}


def capacities(*each):
    return {f"system/cpu/cpu{cpu}/cpu_capacity": f"{own}\n" for cpu, own in enumerate(each)}


def intel_hybrid(performance, efficiency):
    cores = [(2 * core, 2 * core + 1) for core in range(performance)]
    cores += [(2 * performance + core,) for core in range(efficiency)]
    return hyperthreads(cores) | {"cpu_core/cpus": f"0-{2 * performance - 1}\n"}


@pytest.fixture
def linux(tmp_path, monkeypatch):
    def build(files, allowed):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
        for name, text in files.items():
            (path := tmp_path / "sys/devices" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return tmp_path

    return build


SERVER = hyperthreads([(core, core + 32) for core in range(32)])
MACHINES = {
    "hyperthreads": (SERVER, range(64), 32),
    "a container on four cores' eight threads": (SERVER, [0, 1, 2, 3, 32, 33, 34, 35], 4),
    "a container on one thread of each of eight cores": (SERVER, range(8), 8),
    "a desktop with efficiency cores": (intel_hybrid(8, 16), range(32), 8),
    "a laptop with two performance cores": (intel_hybrid(2, 8), range(12), 10),
    "confined to efficiency cores": (intel_hybrid(8, 16), range(16, 22), 6),
    "big, middle and little": (capacities(*[280] * 4, *[850] * 3, 1024), range(8), 4),
    "a sandbox without /sys": ({}, range(6), 6),
}


@on_linux
@pytest.mark.parametrize("name", MACHINES)
def test_the_default_is_the_fast_physical_cores(linux, name):
    files, allowed, cores = MACHINES[name]
    assert fast_cores(linux(files, allowed)) == cores


@pytest.mark.parametrize(("performance_cores", "cores"), [("8", 8), ("", 12)])
def test_a_mac_is_asked_through_sysctl(monkeypatch, tmp_path, performance_cores, cores):
    facts = {"hw.perflevel0.physicalcpu": performance_cores, "machdep.cpu.brand_string": "Apple M2"}
    for module in topology, machine:
        monkeypatch.setattr(module, "sysctl", facts.get)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 12)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        found = machine.usable_cores(tmp_path), numa_nodes(tmp_path), machine.processor_name()
    assert found == (cores, [], "Apple M2")


@on_linux
def test_nodes_have_only_the_cpus_that_are_allowed(linux):
    lists = {0: "0-3,8-11\n", 1: "4-7\n", 2: "\n", 10: "12-15\n"}
    files = {f"system/node/node{node}/cpulist": text for node, text in lists.items()}
    expected = [NumaNode(0, frozenset({2, 3, 8})), NumaNode(10, frozenset({12}))]
    assert numa_nodes(linux(files, [2, 3, 8, 12])) == expected


@on_linux
def test_memory_moves_only_to_a_node_that_exists_and_keeps_its_contents():
    data, nodes = np.full(100_000, 7, np.uint8), numa_nodes()
    if not (nodes and move_to_node(data[:0], nodes[0].number)):
        pytest.skip("this system has no NUMA, or forbids the call")
    assert move_to_node(data, nodes[0].number)
    assert not move_to_node(data, 1023)
    assert (data == 7).all()
