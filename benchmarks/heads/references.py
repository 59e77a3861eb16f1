"""Untrained heads for a target, built from the reference packages that `make test` installs."""

import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from loguru import logger
from safetensors.torch import save_file

# The models take one type alias from this module, which would need `datasets` and more.
sys.modules.setdefault("speculators.train.data", SimpleNamespace(BatchType=dict))
logger.disable("speculators")

import speculators  # noqa: E402
from dflash import model as dflash  # noqa: E402

_INHERITED = (
    *("vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "rope_parameters"),
)


def new_dflash(target: Any, layers: int, aux_layers: int, block_size: int, rank: int | None) -> Any:
    """Its layers have the sizes of the target's. With a selector's `rank`, it is a DFlash2."""
    settings = {
        "block_size": block_size,
        "mask_token_id": 0,
        "target_layer_ids": dflash.build_target_layer_ids(target.num_hidden_layers, aux_layers),
    }
    if rank:
        settings |= {"selector_rank": rank, "selector_top_k": 16}
        settings |= {"conv_kernel_size": 2, "conv_group_size": 16}
    kind = dflash.DFlash2DraftModel if rank else dflash.DFlashDraftModel
    fields = {"architectures": [kind.__name__], "num_target_layers": target.num_hidden_layers}
    head = kind(_layer_config("qwen3", target, layers, dflash_config=settings, **fields))
    for name, parameter in head.named_parameters():
        if name.endswith("base_kernel"):  # it starts uninitialised
            parameter.data.zero_()[:, 0] = 1
    return head


def save_dflash(head: Any, folder: Path) -> None:
    head.config.save_pretrained(folder)
    tensors = {
        name.replace("codebook.weight", "codebook"): tensor.bfloat16()
        for name, tensor in head.state_dict().items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def new_eagle3(target: Any, vocabulary: torch.Tensor, drafts: int) -> Any:
    """`vocabulary` is the tokens that it can name, in rising order."""
    depth = target.num_hidden_layers
    config = speculators.SpeculatorModelConfig.registry["eagle3"](
        transformer_layer_config=_layer_config("llama", target, 1),
        draft_vocab_size=len(vocabulary),
        eagle_aux_hidden_state_layer_ids=[2, depth // 2, depth - 3],
        norm_before_residual=True,
        speculators_config=speculators.SpeculatorsConfig(
            algorithm="eagle3",
            proposal_methods=[{"proposal_type": "greedy", "speculative_tokens": drafts}],
            default_proposal_method="greedy",
            verifier=speculators.VerifierConfig.from_config(target),
        ),
    )
    config.transformer_layer_config._attn_implementation = "eager"
    head = speculators.SpeculatorModel.registry["eagle3"](config)
    if head.use_draft_vocab:
        head.t2d[vocabulary] = True
        head.d2t.copy_(vocabulary - torch.arange(len(vocabulary)))
    head.lm_head.requires_grad_().weight.data.normal_(std=0.02)
    return head


def save_eagle3(head: Any, folder: Path) -> None:
    """Without an embedding, so that it uses the target's."""
    tensors = {name: each for name, each in head.state_dict().items() if "embed_tokens" not in name}
    head.save_pretrained(folder, state_dict=tensors)


def _layer_config(family: str, target: Any, layers: int, **fields: object) -> Any:
    inherited = {name: getattr(target, name) for name in _INHERITED}
    return transformers.AutoConfig.for_model(
        family, num_hidden_layers=layers, **inherited, **fields
    )
