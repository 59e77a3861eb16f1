"""Gets the compiled kernels: from the cache, or else from a child process that builds them."""

import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import llvmlite
import xxhash

from outrider.backends.cpu.kernels.catalogue import all_kernels
from outrider.core.disk_cache import cached
from outrider.core.errors import ConfigError
from outrider.core.progress import stage
from outrider.jit.compiler import Library
from outrider.jit.instruction_sets import InstructionSet

CODE_MARK = "object code: "
_PACKAGE = Path(__file__).parents[2]
# Everything that a generator can import.
_SOURCE_FOLDERS = ("backends/cpu", "jit", "weights", "core")


@cache
def load_library(isa: InstructionSet) -> Library:
    stamp = _stamp(isa)
    code = cached(f"kernels/{isa.name}-{stamp}.bin", stamp, lambda: _build_in_child(isa))
    return Library(all_kernels(isa), isa, bytes(code))


def _stamp(isa: InstructionSet) -> str:
    digest = xxhash.xxh3_64(
        repr((llvmlite.__version__, sys.platform, platform.machine(), isa.features)).encode()
    )
    for folder in _SOURCE_FOLDERS:
        for source in sorted((_PACKAGE / folder).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()


def _build_in_child(isa: InstructionSet) -> Iterator[bytes]:
    """A failure in LLVM or an illegal instruction kills the child, and we live to explain it."""
    command = [sys.executable, "-P", "-m", "outrider.backends.cpu.build", isa.name]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    with stage(f"Compiling the {isa.name} kernels"):
        child = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=environment, check=False
        )
        code = re.search(rf"^{CODE_MARK}([0-9a-f]+)\r?$", child.stdout.decode("latin-1"), re.M)
        if child.returncode or not code:
            lines = child.stderr.decode(errors="replace").strip().splitlines()
            reason = lines[-1] if lines else f"exit status {child.returncode}"
            hint = "; try --instruction-set portable" if isa.features else ""
            raise ConfigError(f"the {isa.name} kernels do not work here ({reason}){hint}")
    yield bytes.fromhex(code[1])
