"""Wraps the machine: files, the disk cache, child processes, cores and memory."""
