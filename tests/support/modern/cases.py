"""Tiny checkpoints of the families with windows, recurrent layers or latent attention."""

from tests.support.modern import gemma, gpt_oss, latent, qwen_hybrid

MODERN_CASES = gemma.CASES | gpt_oss.CASES | latent.CASES | qwen_hybrid.CASES
