"""gpt-oss."""

from outrider.models.families.base import Family

FAMILIES: dict[str, type[Family]] = {}
