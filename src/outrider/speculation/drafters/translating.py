"""Drafts with a small model whose vocabulary is not the target's."""

import codecs
import math
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from outrider.api.params import SamplingParams
from outrider.backends import reference
from outrider.backends.host_sampling import HostLogits
from outrider.backends.step import SegmentOutput
from outrider.sequence.request import EngineRequest
from outrider.sequence.sequence import Sequence
from outrider.speculation.drafters.draft_reader import OPENING, WINDOW, DraftReader
from outrider.speculation.drafters.interface import BatchDrafter, DraftQuery, Proposal
from outrider.system.arrays import FloatArray
from outrider.text.vocabulary_bridge import VocabularyBridge
from outrider.worker.model_worker import ModelWorker

# The reply's last tokens may yet merge with what follows, so they count as drafted.
_UNSETTLED_TOKENS = 4
# Of the last word, the draft reconsiders at most this many of its own tokens.
_MOST_OPEN_TOKENS = 2


class _Twin:
    """A sequence in the draft's tokens. Those lack the last few of the reply."""

    def __init__(self, original: Sequence, bridge: VocabularyBridge, worker: ModelWorker) -> None:
        request, prompt = original.request, original.tokens[: original.prompt_length]
        # The draft would skip the middle of a long prompt, so that is not even translated.
        own = bridge.prompt([*prompt[:OPENING], *prompt[OPENING:][-WINDOW:]]) or [0]
        params = SamplingParams(cache_salt=request.params.cache_salt)
        self.sequence = Sequence(
            EngineRequest(_known(own, worker), params, request.options), print, bridge.draft, worker
        )
        self.sequence.max_length = len(own) + original.max_length - len(prompt)
        self._bridge, self._worker, self._read, self._unsettled = bridge, worker, len(prompt), ""
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")

    def translate(self, query: DraftQuery) -> DraftQuery:
        """Return the query for the draft, whose `expected` tokens are the open ones."""
        target, draft, tokens = self._bridge.target, self._bridge.draft, query.sequence.tokens
        if new := tokens[self._read :]:
            self._read = len(tokens)
            self._settle(self._decoder.decode(b"".join(target.pieces[token] for token in new)))
        tail = _known(
            draft.encode_verbatim(self._unsettled + target.decode(query.drafted)), self._worker
        )
        opened = 0
        for token in reversed(tail[-_MOST_OPEN_TOKENS:]):
            opened += 1
            if not draft.pieces[token][:1].isalpha():
                break
        closed = len(tail) - opened
        return replace(query, sequence=self.sequence, drafted=tail[:closed], expected=tail[closed:])

    def _settle(self, text: str) -> None:
        draft, self._unsettled = self._bridge.draft, self._unsettled + text
        settled = draft.encode_verbatim(self._unsettled)[:-_UNSETTLED_TOKENS]
        spelled = b"".join(draft.pieces[token] for token in settled)
        rest = self._unsettled.encode()[len(spelled) :]
        while settled and rest and rest[0] & 0xC0 == 0x80:  # The cut is inside a character.
            rest = draft.pieces[settled.pop()] + rest
        self.sequence.tokens += _known(settled, self._worker)
        self._unsettled = rest.decode(errors="ignore")


class TranslatingDrafter(BatchDrafter):
    """The model reads the text in its own tokens, and its prediction becomes one of the target's.

    That is sampled like any drafter's row, with the target's rules and noise.
    """

    # Weights for 1, the log-odds of the token among those translated, the temperature, and the
    # logarithm of the probability that those have together.
    prior = (0.0, 0.8, 0.3, 1.0)
    typical_tokens = 1
    kind = "model"
    free = False

    def __init__(
        self, name: str, worker: ModelWorker, skims: bool, bridge: VocabularyBridge
    ) -> None:
        self.name, self.worker, self._bridge = name, worker, bridge
        self._reader = DraftReader(worker, skims)
        self._twins: WeakKeyDictionary[Sequence, _Twin] = WeakKeyDictionary()

    def estimated_rows(self, query: DraftQuery) -> int:
        return self._reader.unread_tokens(self._translate(query))

    def propose(self, queries: list[DraftQuery]) -> list[Proposal]:
        translated = list(map(self._translate, queries))
        rows: list[list[FloatArray]] = [[] for _ in queries]
        for index, _, output in self._reader.read(translated, sampled=False):
            rows[index] += list(output.logits.to_host()[:, : self.worker.vocab_size].copy())
        return list(map(self._proposal, queries, translated, rows))

    def release(self, sequence: Sequence) -> None:
        if twin := self._twins.get(sequence):
            self._reader.release(twin.sequence)

    def _translate(self, query: DraftQuery) -> DraftQuery:
        if query.sequence not in self._twins:
            self._twins[query.sequence] = _Twin(query.sequence, self._bridge, self.worker)
        return self._twins[query.sequence].translate(query)

    def _proposal(self, query: DraftQuery, own: DraftQuery, rows: list[FloatArray]) -> Proposal:
        proposal, last = Proposal(), (query.drafted or query.sequence.tokens)[-1]
        if rows and (found := self._bridge.next_tokens(own.expected, np.stack(rows), last)):
            logits = np.full((1, len(self._bridge.target.pieces)), -np.inf, np.float32)
            logits[0, list(found)] = np.log(list(found.values()))
            output = SegmentOutput([iter(())], HostLogits(logits, reference.draw))
            proposal.add_sample(query, output, 0, math.log(max(sum(found.values()), 0.05)))
        return proposal


def _known(tokens: list[int], worker: ModelWorker) -> list[int]:
    """Leave out tokens that the draft's tokenizer has and its weights lack."""
    return [token for token in tokens if token < worker.vocab_size]
