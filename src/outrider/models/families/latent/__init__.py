"""The families with multi-head latent attention (MLA)."""

from outrider.models.families.base import Family
from outrider.models.families.latent.deepseek import DeepseekV2, DeepseekV3, DeepseekV32
from outrider.models.families.latent.glm import Glm4MoeLite, GlmMoeDsa
from outrider.models.families.latent.glm5_next import Glm5Next

LATENT_FAMILIES: dict[str, type[Family]] = {
    "deepseek_v3": DeepseekV3,
    "deepseek_v2": DeepseekV2,
    "deepseek_v32": DeepseekV32,
    "kimi_k2": DeepseekV3,
    "kimi_k25": DeepseekV3,
    "glm4_moe_lite": Glm4MoeLite,
    "glm_moe_dsa": GlmMoeDsa,
    "glm5_next": Glm5Next,
    "glm5_next_text": Glm5Next,
}
