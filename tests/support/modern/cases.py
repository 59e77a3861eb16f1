"""Tiny checkpoints of the families that need more than a config to write, read or convert."""

from tests.support.modern import gemma, gpt_oss, latent, qwen4, qwen_hybrid, relatives

MODERN_CASES = (
    gemma.CASES | gpt_oss.CASES | latent.CASES | qwen4.CASES | qwen_hybrid.CASES | relatives.CASES
)
