"""Which back end runs: the one that a config asks for, or else the best that works here."""

import contextlib
import logging
import os
import re
from importlib import import_module, metadata
from importlib.util import find_spec

from outrider.api.config import Config
from outrider.api.errors import ConfigError, first_line
from outrider.backends.cpu.backend import CpuPlatform
from outrider.backends.gpus import visible_gpus
from outrider.backends.interface import Platform

logger = logging.getLogger(__name__)

_GET_THE_EXTRA = "pip install 'outrider[gpu]'"
_OLDEST_TRITON = (3, 6)  # the first that the kernels have been compiled with


def choose_platform(config: Config) -> Platform:
    """Choose the back end. This may be slow and may warn, so a load calls it once."""
    platform = None
    if config.named_backend == "torch":
        platform = _torch_platform(config)
    elif gpus_on_offer(config):
        platform = _gpu_if_usable(config)
    _warn_of_ignored_settings(config, on_torch=platform is not None)
    return platform or CpuPlatform(config)


def gpus_on_offer(config: Config) -> int:
    """Count the GPUs that a config asks for or gets by default. They may yet prove unusable."""
    by_default = config.named_backend is None and os.environ.get("OUTRIDER_AUTO_GPU") != "0"
    return visible_gpus() if by_default or config.asks_for_gpu else 0


def _gpu_if_usable(config: Config) -> Platform | None:
    if not (obstacle := _package_problem()):
        try:
            return _torch_platform(config)
        except (ConfigError, RuntimeError) as error:  # the second is CUDA's
            obstacle = first_line(error).removesuffix("; use --backend cpu")
    logger.warning("Running on the CPU, though there is a GPU: %s", obstacle)
    return None


def _package_problem() -> str | None:
    """Say what is wrong with PyTorch or Triton, without the seconds that importing them takes."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        if (version := metadata.version("torch")).endswith("+cpu"):
            return f"PyTorch {version} has no CUDA; pip uninstall torch, then {_GET_THE_EXTRA}"
    if not (find_spec("torch") and find_spec("triton")):
        return f"it needs PyTorch and Triton: {_GET_THE_EXTRA}"
    with contextlib.suppress(metadata.PackageNotFoundError):
        version = metadata.version("triton")
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_TRITON:
            return f"Triton {version} is too old: {_GET_THE_EXTRA}"
    return None


def require_torch() -> None:
    try:
        import_module("outrider.backends.torch.backend")
    except (ImportError, OSError) as error:  # the second, if its libraries are damaged
        advice = f"the torch back end needs PyTorch: {_GET_THE_EXTRA}"
        raise ConfigError(f"{advice} ({first_line(error)})") from None


def _torch_platform(config: Config) -> Platform:
    require_torch()
    from outrider.backends.torch.backend import TorchPlatform

    if config.tensor_parallel_size == 1:
        return TorchPlatform(config)
    from outrider.backends.torch.parallel.leader import ParallelPlatform

    return ParallelPlatform(config, TorchPlatform(config))


def _warn_of_ignored_settings(config: Config, on_torch: bool) -> None:
    given: dict[str, object]
    if on_torch:
        given = {"--threads": config.threads, "--instruction-set": config.instruction_set}
    else:
        share = config.gpu_memory_utilization
        given = {
            "--device": config.names_a_gpu,
            "--dtype": config.dtype and (config.dtype != "float32" or config.quantization),
            "--gpu-memory-utilization": share != Config.gpu_memory_utilization,
        }
    if ignored := ", ".join(flag for flag, value in given.items() if value):
        logger.warning(
            "No effect: %s (the back end is %s)", ignored, "torch" if on_torch else "cpu"
        )
