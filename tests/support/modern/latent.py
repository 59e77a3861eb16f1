"""Tiny checkpoints of the families with latent attention."""

from tests.support.modern import glm5_next

CASES = glm5_next.CASES
