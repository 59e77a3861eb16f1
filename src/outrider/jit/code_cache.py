"""The disk cache of compiled kernels, and the child process that fills it."""

import platform
import subprocess
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import llvmlite
import xxhash

from outrider.api.errors import ConfigError
from outrider.jit.instruction_sets import InstructionSet
from outrider.system.child import start_module
from outrider.system.disk_cache import cached
from outrider.system.progress import stage_by_share

_CODE_MARK, _SHARE_MARK = "object code: ", "share done: "
_PACKAGE = Path(__file__).parents[1]


def object_code(
    name: str,
    isa: InstructionSet,
    builder: str,
    sources: Sequence[str],
    arguments: Sequence[str] = (),
) -> bytes:
    """Return object code from the cache, and compile it first if it is not there.

    Args:
        name: What the user is told is being compiled, and the start of the file's name.
        builder: A module that calls `hand_over`. It gets the set's name, and then `arguments`.
        sources: Glob patterns for the files of this package that the generators import.
    """
    stamp = stamp_of(isa, sources)
    build = partial(_build_in_child, name, isa, builder, *arguments)
    return bytes(cached(f"kernels/{name}-{stamp}.bin", stamp, build))


def hand_over(code: bytes) -> None:
    """Print object code for the parent, on a marked line, since libraries may print too."""
    print(f"\n{_CODE_MARK}{code.hex()}", flush=True)


def report_share(share: float) -> None:
    print(f"\n{_SHARE_MARK}{share}", flush=True)


def stamp_of(isa: InstructionSet, sources: Sequence[str]) -> str:
    digest = xxhash.xxh3_64(
        repr((llvmlite.__version__, sys.platform, platform.machine(), isa.features)).encode()
    )
    for pattern in sources:
        for source in sorted(_PACKAGE.glob(pattern)):
            digest.update(source.read_bytes())
    return digest.hexdigest()


def _build_in_child(
    name: str, isa: InstructionSet, builder: str, *arguments: str
) -> Iterator[bytes]:
    """Compile in a child, so that an abort or an illegal instruction becomes an error here."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with stage_by_share(f"Compiling the {name} kernels") as report:
        code, last_words = "", ""
        with start_module(builder, isa.name, *arguments, **pipes) as child:
            try:
                for line in (each.decode(errors="replace").strip() for each in child.stdout or ()):
                    if line.startswith(_SHARE_MARK):
                        report(float(line.removeprefix(_SHARE_MARK)))
                    elif line.startswith(_CODE_MARK):
                        code = line.removeprefix(_CODE_MARK)
                    else:
                        last_words = line or last_words
            except BaseException:
                child.kill()
                raise
        if child.returncode or not code:
            reason = last_words or f"exit status {child.returncode}"
            hint = "; try --instruction-set portable" if isa.features else ""
            raise ConfigError(f"the {name} kernels do not work here ({reason}){hint}")
    yield bytes.fromhex(code)
