"""How replicas share the cores of a machine or a cluster."""

from collections.abc import Sequence

MAX_REPLICAS = 1024


def room_for(threads: int, node_cpus: Sequence[int]) -> int:
    """The replicas that fit. One cannot span two nodes."""
    return sum(cpus // threads for cpus in node_cpus)


def threads_each(replicas: int, node_cpus: Sequence[int]) -> int:
    """The most with which they all fit, or else one."""
    counts = range(1, max(node_cpus, default=0) + 1)
    return max(
        (threads for threads in counts if room_for(threads, node_cpus) >= replicas), default=1
    )
