"""Compiles kernel generators to object code, and links object code into the process."""

import ctypes
import marshal
from collections.abc import Callable, Mapping
from functools import cache, partial

import xxhash
from llvmlite import binding, ir

from outrider.jit.builtin import as_builtin, declare_c_api, emit_entry
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.kernel import Argument, Kernel

# Calls through CFUNCTYPE release the GIL.
_KernelFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_int64] * 3)


def compile_kernels(
    kernels: Mapping[str, Kernel],
    isa: InstructionSet,
    triple: str | None = None,
    report: Callable[[float], None] = lambda _: None,
) -> bytes:
    """Return a `Library`'s code, for this machine unless a target `triple` names another kind.

    Call this in a child, since LLVM aborts on what it cannot compile. LLVM tells nothing of its
    progress, so each kernel is an object file of its own, and `report` hears the share done.
    """
    objects = []
    for name, kernel in kernels.items():
        objects.append(object_file({name: kernel}, isa, triple))
        report(len(objects) / len(kernels))
    return marshal.dumps(objects)


def object_file(
    kernels: Mapping[str, Kernel], isa: InstructionSet, triple: str | None = None
) -> bytes:
    machine = _target_machine(isa, triple)
    source = ir.Module("kernels")
    source.triple, source.data_layout = machine.triple, str(machine.target_data)
    for name, kernel in kernels.items():
        kernel.emit(source, _symbol(name))
        if kernel.builtin:
            emit_entry(source.get_global(_symbol(name)), _entry_symbol(name))
    module = binding.parse_assembly(str(source))
    module.verify()

    # The generators choose their own vectors and unrolling; LLVM's would only spill registers.
    tuning = binding.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


class Library:
    """Compiled kernels, linked into this process for as long as this object lives.

    `load_extra` returns the library of a further kernel. It is not called until that is needed.
    Code for another `triple` is linked all the same, but cannot be called.
    """

    def __init__(
        self,
        kernels: Mapping[str, Kernel],
        isa: InstructionSet,
        code: bytes,
        load_extra: Callable[[str], "Library"] | None = None,
        triple: str | None = None,
    ) -> None:
        self._load_extra = cache(load_extra) if load_extra else None
        self.isa = isa
        self.kernels = kernels
        self.digest = xxhash.xxh3_64_hexdigest(code)
        machine = _target_machine(isa, triple)
        declare_c_api()
        self._linker = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        for each in marshal.loads(code):
            self._linker.add_object_file(binding.ObjectFileRef.from_data(each))
        self._linker.finalize_object()
        self.addresses: dict[str, int] = {
            name: self._linker.get_function_address(_symbol(name)) for name in kernels
        }
        self._functions = {name: _KernelFunction(at) for name, at in self.addresses.items()}

    def holder_of(self, name: str) -> "Library":
        """Return the library that has a kernel: this one, or one of extra kernels."""
        return self._load_extra(name) if self._load_extra and name not in self.kernels else self

    def call(self, name: str, *, thread: int = 0, **arguments: Argument) -> None:
        """Run a kernel's single item on this thread, without the GIL."""
        self.bind(name, thread=thread, **arguments)()

    def bind(self, name: str, *, thread: int = 0, **arguments: Argument) -> Callable[[], None]:
        """Prepare a `call`, with its arguments encoded once. Their arrays must stay alive."""
        words = self.kernels[name].encode(arguments)
        return partial(self._functions[name], (ctypes.c_int64 * len(words))(*words), 0, 1, thread)

    def builtin(self, name: str) -> Callable[..., object]:
        """Return a `builtin` kernel as a function that takes its arguments' words, in order."""
        return as_builtin(name, self._linker.get_function_address(_entry_symbol(name)), self)


def _symbol(name: str) -> str:
    return f"outrider_{name}"


def _entry_symbol(name: str) -> str:
    return f"outrider_builtin_{name}"


def _target_machine(isa: InstructionSet, triple: str | None = None) -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()
    target = binding.Target.from_triple(triple or binding.get_process_triple())
    return target.create_target_machine(
        features=",".join(f"+{feature}" for feature in isa.features),
        opt=3,
        reloc="static" if target.name.startswith("x86") else "default",
        codemodel="jitdefault",
        jit=True,
    )
