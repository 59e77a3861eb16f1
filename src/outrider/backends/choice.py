"""Which back end a config asks for."""

from outrider.backends.cpu.backend import CpuPlatform
from outrider.backends.interface import Platform
from outrider.core.config import Config
from outrider.core.errors import ConfigError, first_line


def platform_for(config: Config) -> Platform:
    if config.backend != "torch":
        return CpuPlatform(config)
    try:
        from outrider.backends.torch.backend import TorchPlatform
    except (ImportError, OSError) as error:  # the second, if its libraries are damaged
        advice = "the torch back end needs PyTorch: pip install 'outrider[gpu]'"
        raise ConfigError(f"{advice} ({first_line(error)})") from None
    return TorchPlatform(config)
