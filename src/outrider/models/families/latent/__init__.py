"""The families with multi-head latent attention (MLA)."""

from outrider.models.families.base import Family
from outrider.models.families.latent.glm5_next import Glm5Next

LATENT_FAMILIES: dict[str, type[Family]] = {
    "glm5_next": Glm5Next,
    "glm5_next_text": Glm5Next,
}
