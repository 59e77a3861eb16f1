"""How replicas share the cores and GPUs of a machine or a cluster."""

from collections.abc import Sequence

from outrider.api.config import Config
from outrider.api.errors import ConfigError

MAX_REPLICAS = 1024


def room_for(threads: int, node_cpus: Sequence[int]) -> int:
    """Count the replicas that fit. One cannot span two nodes."""
    return sum(cpus // threads for cpus in node_cpus)


def threads_each(replicas: int, node_cpus: Sequence[int]) -> int:
    """Return the most threads with which all replicas fit, or else one."""
    counts = range(1, max(node_cpus, default=0) + 1)
    return max((n for n in counts if room_for(n, node_cpus) >= replicas), default=1)


def require_a_gpu_each(replicas: int, gpus: int, where: str) -> None:
    if gpus < replicas:
        raise ConfigError(
            f"--replicas {replicas} needs a GPU for each, but {where} has {gpus}; "
            f"use {'fewer, or ' if gpus else ''}--backend cpu"
        )


def refuse_a_numbered_gpu(config: Config) -> None:
    if config.asks_for_gpu and (config.device or "cuda").lower() != "cuda":
        raise ConfigError(
            f"Ray gives each replica its GPU, so the device must be cuda, not {config.device}; "
            "CUDA_VISIBLE_DEVICES limits its choice"
        )
