"""Which packed layout each weight type has."""

from outrider.backends.cpu.formats import BlockFormat, ExponentFormat, FloatFormat, PanelFormat
from outrider.backends.cpu.low_bit_formats import LOW_BIT_FORMATS
from outrider.backends.cpu.scaled_formats import SCALED_FORMATS
from outrider.jit.instruction_sets import InstructionSet
from outrider.weights.blocks import SCHEMES
from outrider.weights.quantization import FLOAT_TYPES
from outrider.weights.types import WeightType

# The CPU back end has kernels for these types, and no others.
FORMATS: dict[WeightType, type[PanelFormat]] = {
    **dict.fromkeys(SCHEMES, BlockFormat),
    **dict.fromkeys(FLOAT_TYPES, FloatFormat),
    WeightType.MXFP4: ExponentFormat,
    **LOW_BIT_FORMATS,
    **SCALED_FORMATS,
}


def panel_format(isa: InstructionSet, kind: WeightType, full_precision: bool) -> PanelFormat:
    """Return a type's layout. Only a matmul with integer activations can read a skewed panel."""
    can_skew = FORMATS[kind].can_skew and not full_precision
    return FORMATS[kind](isa, kind, skewed=isa.tile.skewed and can_skew)
