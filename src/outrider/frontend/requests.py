"""`GenerateRequest`: what every HTTP dialect, the Python API and the command line ask for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from outrider.api.options import NO_OPTIONS, Options
from outrider.api.params import SamplingParams
from outrider.frontend.chat.conversation import Conversation
from outrider.frontend.prompts import Mixed
from outrider.structured_output.source import Structure
from outrider.text.infill import Infill

AnyPrompt = str | Mixed | Infill | Conversation


@dataclass(frozen=True, kw_only=True)
class GenerateRequest:
    """Asks for replies to prompts that have not been tokenized yet.

    Attributes:
        best: Of each prompt's choices, return only this many: those of highest mean logprob.
        structure_param: The name of the field that gave `structure`, for errors.
        biases: Added to the logit of a token id, or of each token of a text. None bans them.
        keep_last: A longer prompt is cut to its last tokens; -1 keeps as many as fit.
        body_bytes: The size of its HTTP body, which predicts the work of preparing it.
            It is 0 for a caller in this process.
        replica: In a cluster, the number of the replica that should run it.
        adapter_name: Asks for this LoRA adapter alone, at scale 1.
    """

    prompts: Sequence[AnyPrompt]
    params: SamplingParams
    options: Options = NO_OPTIONS
    best: int | None = None
    structure: Structure | None = None
    structure_param: str = ""
    biases: Mapping[int | str, float | None] = field(default_factory=dict)
    add_special_tokens: bool | None = None
    keep_last: int | None = None
    body_bytes: int = 0
    replica: int | None = None
    adapter_name: str | None = None

    @property
    def replies(self) -> int:
        return len(self.prompts) * self.options.choices
