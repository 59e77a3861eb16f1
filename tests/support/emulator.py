"""Runs ARM kernels under QEMU, one replay at a time.

The arrays that a replay uses are copied into a file, and every address in its table is moved to
match. A small ARM program maps that file, calls the kernel and exits, and the arrays come back.
"""

import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
from numpy.lib.array_utils import byte_bounds

from outrider.backends.cpu.adapters import CpuAdapters
from outrider.jit.compiler import object_file
from outrider.jit.thread_pool import ThreadPool

_MAPPED_AT, _HEADER_BYTES, _ALIGNMENT = 1 << 44, 4096, 64
# The file, which is standard input, begins with a kernel's address and then its arguments.
_PROGRAM = f"""
.global _start, memset, memcpy
_start:
    mov x0, #{_MAPPED_AT}; mov x1, #1 << 30; mov x2, #3; mov x3, #0x11; mov x4, #0; mov x5, #0
    mov x8, #222; svc #0  // mmap: to read and write, shared and fixed
    ldr x9, [x0], #8; mov x1, #0; mov x2, #1; mov x3, #0; blr x9
    mov x0, #0; mov x8, #93; svc #0  // exit
memset:
    cbz x2, done; sub x2, x2, #1; strb w1, [x0, x2]; b memset
memcpy:
    cbz x2, done; sub x2, x2, #1; ldrb w3, [x1, x2]; strb w3, [x0, x2]; b memcpy
done:
    ret
"""
# The first has nothing newer than its set, and so catches any instruction that is.
_PROCESSORS = {"neon-dotprod": "cortex-a76", "neon-i8mm": "max"}


class EmulatedLibrary:
    digest = "emulated"

    def __init__(self, kernels, isa, folder: Path):
        self.kernels, self.isa, self._folder = kernels, isa, folder
        self._more_tables, self._more_arrays = [], []
        (folder / "kernels.o").write_bytes(object_file(kernels, isa, "aarch64-linux-gnu"))
        (folder / "start.s").write_text(_PROGRAM)
        self._binutils("as", "-o", "start.o", "start.s")
        self._binutils("ld", "-o", "program", "start.o", "kernels.o")
        symbols = (line.split() for line in self._binutils("nm", "program").splitlines())
        self.addresses = {name.removeprefix("outrider_"): int(at, 16) for at, _, name in symbols}

    def following_adapters(self):
        """Adapters' kernels find their weights through tables of addresses, which must move too."""
        fill = CpuAdapters.fill

        def noting(adapters, batch):
            fill(adapters, batch)
            spans, packed = adapters._spans.values(), adapters._packed
            self._more_tables = [each.table for each in spans] + [each.pairs for each in packed]
            self._more_tables += adapters._uses.values()
            self._more_arrays = [array for each in packed for array in each.arrays]

        return mock.patch.object(CpuAdapters, "fill", noting)

    def holder_of(self, name):
        return self

    def bind(self, name, **arguments):
        return lambda also=(): self.call(name, also, **arguments)

    def call(self, name, also=(), **arguments):
        """`also` lists the arrays whose addresses are in the `table` argument."""
        also = (*also, *self._more_tables, *self._more_arrays)
        arrays = [each for each in (*arguments.values(), *also) if isinstance(each, np.ndarray)]
        buffers = {byte_bounds(whole): whole for whole in map(_whole_buffer, arrays)}
        places, size = {}, _HEADER_BYTES
        for start, stop in buffers:
            places[start, stop] = slice(size, size + stop - start)
            size += -(-(stop - start) // _ALIGNMENT) * _ALIGNMENT

        def moved(words):
            words = np.array(words, np.int64)
            for (start, stop), place in places.items():
                words[(start <= words) & (words < stop)] += _MAPPED_AT + place.start - start
            return words.view(np.uint8).ravel()

        image, table = np.zeros(size + _HEADER_BYTES, np.uint8), arguments.get("table")
        header = moved([self.addresses[name], *self.kernels[name].encode(arguments)])
        image[: len(header)] = header
        tables = {byte_bounds(t): t for t in (table, *self._more_tables) if t is not None}
        for bounds, place in places.items():
            image[place] = moved(tables[bounds]) if bounds in tables else buffers[bounds]
        image = self._run(image)
        for bounds, place in places.items():
            if bounds not in tables and buffers[bounds].flags.writeable:
                buffers[bounds][:] = image[place]

    def _run(self, image):
        image.tofile(path := self._folder / "memory")
        command = ["qemu-aarch64", "-cpu", _PROCESSORS[self.isa.name], self._folder / "program"]
        with path.open("r+b") as memory:
            subprocess.run(command, stdin=memory, check=True)
        return np.fromfile(path, np.uint8)

    def _binutils(self, program, *arguments):
        command = [f"aarch64-linux-gnu-{program}", *arguments]
        return subprocess.check_output(command, cwd=self._folder, text=True)


class EmulatedPool(ThreadPool):
    def replay(self, table):
        used = ((call.work.counter, *call.arguments.values()) for call in table.calls)
        table.lead([each for group in used for each in group])


def _whole_buffer(array):
    """Return the bytes of what an array is a view of, since kernels go past the ends of views."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array.ravel(order="K").view(np.uint8)
