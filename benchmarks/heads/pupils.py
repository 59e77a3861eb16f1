"""How a DFlash2 head and an EAGLE-3 head learn replies by heart, and what they then draft."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import references
import torch
from torch.nn.functional import cross_entropy, pad

# From an anchor's position to the tokens drafted after it.
Drafter = Callable[[int], torch.Tensor]

DRAFTS = 7
_BLOCK = DRAFTS + 1
_NO_LABEL = -100


@dataclass(frozen=True)
class Text:
    """`states[i]` enters the target's layer i. An anchor is a reply's token with more to follow."""

    tokens: torch.Tensor
    anchors: torch.Tensor
    states: Sequence[torch.Tensor]

    def features(self, aux_layers: Sequence[int]) -> torch.Tensor:
        return torch.cat([self.states[layer] for layer in aux_layers], dim=-1)

    def following(self) -> torch.Tensor:
        """For each anchor, the tokens that its drafts should be."""
        padded = pad(self.tokens, (0, DRAFTS), value=_NO_LABEL)
        return padded[self.anchors[:, None] + torch.arange(1, _BLOCK)]


class DFlash2Pupil:
    kind = "DFlash2"

    def __init__(self, target: Any, texts: Sequence[Text]) -> None:
        self.head = references.new_dflash(
            target.config, 2, aux_layers=5, block_size=_BLOCK, rank=32
        )
        self._target = target
        self._rivals = torch.cat([text.tokens for text in texts]).unique()
        self._aux_layers = [layer + 1 for layer in self.head.target_layer_ids]

    def loss(self, text: Text) -> torch.Tensor:
        """Of the logits, and of the selector's choice among the best of them."""
        labels, selector = text.following(), self.head.candidate_selector
        previous = torch.cat([text.tokens[text.anchors, None], labels[:, :-1]], dim=1)
        known = labels != _NO_LABEL
        hidden, labels, previous = self._all_blocks(text)[known], labels[known], previous[known]
        logits = hidden @ self._target.lm_head.weight[self._rivals_of(hidden)].T
        best, places = logits.detach().topk(selector.top_k)
        candidates = self._rivals[places]
        query = selector.predecessor_codebook(previous) * selector.hidden_projection(hidden)
        scores = best + (selector.successor_codebook(candidates) * query[:, None]).sum(dim=-1)
        rows, places = (candidates == labels[:, None]).nonzero(as_tuple=True)
        choosing = cross_entropy(scores[rows], places, reduction="sum") / len(labels)
        return cross_entropy(logits, torch.searchsorted(self._rivals, labels)) + choosing

    def drafter(self, text: Text) -> Drafter:
        return partial(self._propose, text)

    def save(self, folder: Path) -> None:
        references.save_dflash(self.head, folder)

    @torch.no_grad()
    def _rivals_of(self, hidden: torch.Tensor) -> torch.Tensor:
        """The whole vocabulary is too slow, so these are the tokens that have been seen to win."""
        winners = self._target.lm_head(hidden[torch.randint(len(hidden), (16,))]).topk(2).indices
        self._rivals = torch.cat([self._rivals, winners.ravel()]).unique()
        return self._rivals

    def _propose(self, text: Text, anchor: int) -> torch.Tensor:
        """By the calls that the package's own generation makes."""
        hidden = self.head(
            position_ids=torch.arange(anchor + _BLOCK)[None],
            noise_embedding=self._embedded(text.tokens[anchor, None]),
            target_hidden=text.features(self._aux_layers)[:, :anchor],
        )
        anchors = text.tokens[anchor, None]
        return self.head.propose(hidden[:, 1:], anchors, self._target.lm_head, 0)[0][0]

    def _embedded(self, anchors: torch.Tensor) -> torch.Tensor:
        blocks = pad(anchors[:, None], (0, DRAFTS), value=self.head.mask_token_id)
        return self._target.get_input_embeddings()(blocks.view(1, -1))

    def _all_blocks(self, text: Text) -> torch.Tensor:
        """In one sequence, so that the context's keys and values are made only once."""
        context, anchors = torch.arange(len(text.tokens)), text.anchors.repeat_interleave(_BLOCK)
        visible = torch.cat([context < anchors[:, None], anchors == anchors[:, None]], dim=1)
        with _convolving_by_block(self.head):
            hidden = self.head(
                position_ids=torch.cat([context, anchors + torch.arange(len(anchors)) % _BLOCK])[
                    None
                ],
                attention_mask=visible[None, None],
                noise_embedding=self._embedded(text.tokens[text.anchors]),
                target_hidden=text.features(self._aux_layers),
            )
        return hidden.view(len(text.anchors), _BLOCK, -1)[:, 1:]


class Eagle3Pupil:
    kind = "EAGLE-3"

    def __init__(self, target: Any, texts: Sequence[Text]) -> None:
        self._vocabulary = torch.cat([text.tokens for text in texts]).unique()
        self.head = references.new_eagle3(target.config, self._vocabulary, DRAFTS)
        self.head.embed_tokens = target.get_input_embeddings()

    def loss(self, text: Text) -> torch.Tensor:
        labels = text.following()
        known = labels != _NO_LABEL
        places = torch.searchsorted(self._vocabulary, labels[known])
        return cross_entropy(self._logits(text)[text.anchors - 1][known], places)

    def drafter(self, text: Text) -> Drafter:
        """A draft is made after the true tokens, which are its own for as long as it is right."""
        drafts = self._vocabulary[self._logits(text).argmax(dim=-1)]
        return lambda anchor: drafts[anchor - 1]

    def save(self, folder: Path) -> None:
        references.save_eagle3(self.head, folder)

    def _logits(self, text: Text) -> torch.Tensor:
        """By the position of the target's state, and then by draft."""
        steps: list[torch.Tensor] = []
        hook = self.head.lm_head.register_forward_hook(lambda _, __, out: steps.append(out[0]))
        # transformers has renamed the keyword by which speculators passes its cache.
        with hook, warnings.catch_warnings(action="ignore", category=FutureWarning):
            self.head(
                hidden_states=text.features(self.head.target_layer_ids)[:, :-1],
                input_ids=text.tokens[None, 1:],
                document_ids=torch.zeros_like(text.tokens[None, 1:]),
                ttt_steps=DRAFTS,
            )
        return torch.stack(steps, dim=1)


@contextlib.contextmanager
def _convolving_by_block(head: Any) -> Iterator[None]:
    """So that no convolution reaches from one block of a sequence into the one before."""
    whole = references.dflash._grouped_dynamic_convolve

    def by_block(hidden: torch.Tensor, deltas: torch.Tensor, *others: Any) -> torch.Tensor:
        blocks = hidden.view(-1, _BLOCK, head.config.hidden_size)
        return whole(blocks, deltas.contiguous(), *others).view_as(hidden)

    references.dflash._grouped_dynamic_convolve = by_block
    try:
        yield
    finally:
        references.dflash._grouped_dynamic_convolve = whole
