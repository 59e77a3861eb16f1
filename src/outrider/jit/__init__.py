"""The JIT compiler of the CPU kernels: a small vector language over LLVM, and a thread pool."""
