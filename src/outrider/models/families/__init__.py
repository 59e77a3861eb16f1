"""The model families. Each turns its config.json into a `ModelConfig`, and names its tensors."""

from outrider.models.families.base import Family
from outrider.models.families.gemma3 import Gemma2, Gemma3
from outrider.models.families.gemma4 import Gemma4, Gemma4Unified
from outrider.models.families.glm import Glm4Moe
from outrider.models.families.glm4 import Glm4
from outrider.models.families.gpt2 import Gpt2
from outrider.models.families.gpt_oss import GptOss
from outrider.models.families.granite import Granite, GraniteMoe
from outrider.models.families.latent import LATENT_FAMILIES
from outrider.models.families.llama import Llama
from outrider.models.families.mistral import Mistral, Mistral3, Mixtral
from outrider.models.families.opt import Opt
from outrider.models.families.phi import Phi3
from outrider.models.families.qwen import Qwen2, Qwen3, Qwen3Moe, Qwen3Vl, Qwen3VlMoe
from outrider.models.families.qwen4 import Qwen4, Qwen4Exp
from outrider.models.families.qwen_hybrid import Qwen3Next, Qwen35, Qwen35Moe

# The keys are `model_type`s. A GGUF file gets the first family that has its architecture.
FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "mistral": Mistral,
    "mistral3": Mistral3,
    "ministral3": Mistral3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "granite": Granite,
    "phi3": Phi3,
    "gpt2": Gpt2,
    "opt": Opt,
    "granitemoe": GraniteMoe,
    "mixtral": Mixtral,
    "qwen3_moe": Qwen3Moe,
    "qwen3_vl": Qwen3Vl,
    "qwen3_vl_moe": Qwen3VlMoe,
    "glm4": Glm4,
    "glm4_moe": Glm4Moe,
    "gemma2": Gemma2,
    "gemma3_text": Gemma3,
    "gemma3": Gemma3,
    "gemma4_text": Gemma4,
    "gemma4": Gemma4,
    "gemma4_unified_text": Gemma4Unified,
    "gemma4_unified": Gemma4Unified,
    "gpt_oss": GptOss,
    "qwen3_next": Qwen3Next,
    "qwen3_5": Qwen35,
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
    "qwen3_5_moe_text": Qwen35Moe,
    "qwen4_exp": Qwen4Exp,
    "qwen4_exp_text": Qwen4Exp,
    "qwen4_moe": Qwen4Exp,
    "qwen4_moe_text": Qwen4Exp,
    "qwen4": Qwen4,
    "qwen4_text": Qwen4,
    **LATENT_FAMILIES,
}
