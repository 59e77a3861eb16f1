"""Reasoning parsers: how each model family separates its reasoning from its answer."""
