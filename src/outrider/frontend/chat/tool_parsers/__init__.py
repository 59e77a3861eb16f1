"""Tool-call parsers, one for each format in which model families write calls.

Each comes with a grammar that keeps the model's calls well-formed, so parsing needs no repairs.
"""
