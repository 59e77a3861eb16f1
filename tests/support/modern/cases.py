"""Tiny checkpoints of the families with windows or recurrent layers."""

from tests.support.modern import gemma, gpt_oss, qwen_hybrid

MODERN_CASES = gemma.CASES | gpt_oss.CASES | qwen_hybrid.CASES
