"""What every kind of tiny head is made of."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers

from tests.support.checkpoints import VOCAB_SIZE
from tests.support.heads.references import speculators
from tests.support.modern import glm5_next

# One of the embedding's rows of padding, as in published heads.
MASK_TOKEN = VOCAB_SIZE - 3
# Unlike the target's, so that a value read from the wrong config shows.
LAYER = {
    "intermediate_size": 192,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 24,
    "rms_norm_eps": 1e-3,
    "rope_theta": 2e3,
}


@dataclass(frozen=True)
class Head:
    path: Path
    target: Path
    most_drafts: int
    oracle: Callable[[list[int], list[int]], torch.Tensor]

    def logits(self, tokens, drafts) -> np.ndarray:
        """The row that each draft is drawn from. The target has seen all tokens but the last."""
        assert len(tokens) > 1
        assert 0 < len(drafts) <= self.most_drafts
        with torch.no_grad():
            return self.oracle(list(map(int, tokens)), list(map(int, drafts))).numpy()


def load_target(folder):
    if transformers.AutoConfig.from_pretrained(folder).model_type == "glm5_next":
        return glm5_next.load(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def hidden_states(target, tokens):
    """Item i enters layer i, as the mean of its streams. The last is after the final norm."""
    states = target(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    return [each.mean(dim=2) if each.ndim == 4 else each for each in states]


def features(target, tokens, aux_layers):
    states = hidden_states(target, tokens)
    return torch.cat([states[layer] for layer in aux_layers], dim=-1)


def layer_config(family, target, **fields):
    names = ("vocab_size", "hidden_size", "max_position_embeddings")
    inherited = {name: getattr(target.config.get_text_config(), name) for name in names}
    return transformers.AutoConfig.for_model(family, **(inherited | LAYER | fields))


def randomise(module):
    """Signals keep their size through each weight, so that none drowns out another."""
    torch.manual_seed(1)
    for name, parameter in module.named_parameters():
        noise = torch.randn_like(parameter)
        if name.endswith("norm.weight") or "fc_norm" in name:
            parameter.data = 1 + 0.3 * noise
        elif name.endswith("base_kernel"):
            parameter.data = 0.4 * noise
            parameter.data[:, 0] += 1
        elif name.endswith("bias") or "codebook" in name:
            parameter.data = 0.5 * noise
        else:
            gain = 0.3 if name == "fc.weight" or "kernel_projection" in name else 1.0
            parameter.data = gain * noise / parameter.shape[-1] ** 0.5
    return module


def speculator(algorithm, target, layer, drafts, **fields):
    """A random model of the speculators package, which knows the target by its folder."""
    config = speculators.SpeculatorModelConfig.registry[algorithm](
        transformer_layer_config=layer,
        speculators_config=speculators.SpeculatorsConfig(
            algorithm=algorithm,
            proposal_methods=[{"proposal_type": "greedy", "speculative_tokens": drafts}],
            default_proposal_method="greedy",
            verifier=speculators.VerifierConfig.from_config(target.config),
        ),
        **({"draft_vocab_size": layer.vocab_size} | fields),
    )
    config.transformer_layer_config._attn_implementation = "eager"
    model = randomise(speculators.SpeculatorModel.registry[algorithm](config))
    if model.use_draft_vocab:
        kept = torch.randperm(layer.vocab_size)[: model.draft_vocab_size].sort().values
        model.t2d[kept] = True
        model.d2t.copy_(kept - torch.arange(len(kept)))
    return model


def load_speculator(folder):
    config = speculators.SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    return speculators.SpeculatorModel.from_pretrained(folder, config=config)


def over_target_vocabulary(model, logits):
    if not model.use_draft_vocab:
        return logits
    rows = torch.full((len(logits), model.verifier_vocab_size), -torch.inf)
    rows[:, model.t2d] = logits
    return rows
