"""The generators of the CPU kernels. Calling one emits code, and computes nothing itself.

Threads share a kernel's work in *items*, which each kernel's docstring defines. For batch
invariance, no result may depend on how many rows share a pass, or on which thread takes an item.
"""
