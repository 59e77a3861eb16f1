"""Native code from Python: the vector language, instruction sets, compiler and thread pool."""
