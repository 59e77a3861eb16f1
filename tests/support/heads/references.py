"""The reference implementations of draft heads, which `make test` installs without their pins."""

import sys
from types import SimpleNamespace

# The models take one type alias from this module, which would need `datasets` and more.
sys.modules.setdefault("speculators.train.data", SimpleNamespace(BatchType=dict))

import speculators  # noqa: E402
from dflash import model as dflash  # noqa: E402

__all__ = ["dflash", "speculators"]
