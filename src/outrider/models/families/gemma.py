"""Gemma 3 and 4."""

from outrider.models.families.base import Family

FAMILIES: dict[str, type[Family]] = {}
