"""The config and tensor names of DSpark, which is DFlash with a bias from the token before."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from outrider.models.families.base import Count, CountOrZero
from outrider.models.heads.dflash_config import DFlashConfig
from outrider.models.heads.readout import Codebook, Readout, Selector
from outrider.models.specs import Matrix
from outrider.weights.tensor import StoredTensor

_PREDECESSORS, _SUCCESSORS = "markov_predecessor.weight", "markov_successor.weight"


class DSparkConfig(DFlashConfig):
    # The confidence head is not read, since the planner calibrates a draft's own probability.
    naming = replace(
        DFlashConfig.naming, unused=(*DFlashConfig.naming.unused, "confidence_head.proj")
    ).plus({"markov_head.markov_w1": _PREDECESSORS, "markov_head.markov_w2": _SUCCESSORS})

    sample_from_anchor: bool = True
    markov_rank: CountOrZero = 256  # DeepSpec's DFlash heads are DSpark heads of rank 0.
    # Only this many of a row's best logits get the bias. The head was trained without such a
    # shortlist, so it needs a longer one than DFlash2 does.
    dspark_draft_topk: Count = 512
    # These variants are refused, since they would load and then draft badly.
    markov_head_type: Literal["vanilla"] = "vanilla"
    dspark_bonus_anchor: Literal[False] = False

    def readout_weights(self) -> list[Matrix]:
        if not self.markov_rank:
            return []
        return [
            Matrix(_PREDECESSORS, self.vocab_size, self.markov_rank),
            Matrix(_SUCCESSORS, self.draft_vocab_size or self.vocab_size, self.markov_rank),
        ]

    def refine(self, readout: Readout, tensors: Mapping[str, StoredTensor]) -> Readout:
        readout = super().refine(readout, tensors)
        if not self.markov_rank:
            return readout
        predecessors, successors = Codebook(tensors[_PREDECESSORS]), Codebook(tensors[_SUCCESSORS])
        return replace(readout, selector=Selector(predecessors, successors, self.dspark_draft_topk))
