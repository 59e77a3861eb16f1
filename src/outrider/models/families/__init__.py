"""Each family reads its own config.json into a `Spec`, and says what its tensors are called."""

from outrider.models.families import gemma, gpt_oss, qwen_hybrid
from outrider.models.families.base import Family
from outrider.models.families.glm import Glm4Moe
from outrider.models.families.gpt2 import Gpt2
from outrider.models.families.granite import Granite, GraniteMoe
from outrider.models.families.llama import Llama
from outrider.models.families.mistral import Mistral, Mixtral
from outrider.models.families.opt import Opt
from outrider.models.families.phi import Phi3
from outrider.models.families.qwen import Qwen2, Qwen3, Qwen3Moe

# By `model_type`.
FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "granite": Granite,
    "phi3": Phi3,
    "gpt2": Gpt2,
    "opt": Opt,
    "granitemoe": GraniteMoe,
    "mixtral": Mixtral,
    "qwen3_moe": Qwen3Moe,
    "glm4_moe": Glm4Moe,
    **gemma.FAMILIES,
    **gpt_oss.FAMILIES,
    **qwen_hybrid.FAMILIES,
}
