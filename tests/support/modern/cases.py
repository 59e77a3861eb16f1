"""Tiny checkpoints of the families with windows or recurrent layers."""

from tests.support.modern import gemma, glm5_next, gpt_oss, qwen_hybrid

MODERN_CASES = gemma.CASES | glm5_next.CASES | gpt_oss.CASES | qwen_hybrid.CASES
