"""Defines the public types: configuration, sampling parameters, results and errors."""
