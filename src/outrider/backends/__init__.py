"""Implementations of `Ops`."""
