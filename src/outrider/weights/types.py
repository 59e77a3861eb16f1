"""Names the types that weights are stored in."""

from typing import Literal

from gguf import GGMLQuantizationType

WeightType = GGMLQuantizationType
# Rounding hurts the "output" more than the "body". A "sensitive" matrix is small, and not rounded.
Role = Literal["body", "output", "sensitive"]
