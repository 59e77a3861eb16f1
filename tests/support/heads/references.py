"""The reference implementations of draft heads, which `make test` installs without their pins."""

import sys
from types import SimpleNamespace

from loguru import logger

# The models take one type alias from this module, which would need `datasets` and more.
sys.modules.setdefault("speculators.train.data", SimpleNamespace(BatchType=dict))
logger.disable("speculators")

import speculators  # noqa: E402
from dflash import model as dflash  # noqa: E402
from speculators.models.dflash2.model_definitions import CandidateSelector  # noqa: E402
from speculators.models.utils import resolve_target_layer_ids  # noqa: E402

__all__ = ["CandidateSelector", "dflash", "resolve_target_layer_ids", "speculators"]
