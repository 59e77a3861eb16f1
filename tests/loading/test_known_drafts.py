"""Which published drafts are known for which models."""

from dataclasses import replace
from pathlib import Path

import pytest

from outrider.loading import known_drafts
from outrider.loading.known_drafts import known_draft_for
from outrider.loading.published_heads import published_heads_for
from outrider.models.decoder import Decoder
from outrider.models.registry import Model, build_model, parse_config
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.locate import open_checkpoint
from tests.support.checkpoints import END_TOKEN, SHAPE
from tests.support.gguf_files import write_gguf

SMOL = "HuggingFaceTB/SmolLM2-135M"
LLAMA = "meta-llama/Llama-3.2-1B"
LLAMA_ENDS = [128001, 128008, 128009]


def described(vocabulary, width, layers, context, ends, family="llama"):
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "num_hidden_layers": layers}
    config = SHAPE | sizes | {"max_position_embeddings": context, "eos_token_id": ends}
    name = "HuggingFaceTB/SmolLM2-1.7B-Instruct"  # which must count for nothing
    decoder = Decoder(parse_config(name, config | {"model_type": family}))
    checkpoint = Checkpoint(name=name, path=Path(name), weight_files=(), config=config, tensors={})
    return Model(family, decoder, {}), checkpoint


MODELS = {
    "SmolLM2-1.7B-Instruct": (described(49152, 2048, 24, 8192, 2), f"{SMOL}-Instruct"),
    "SmolLM2-1.7B": (described(49152, 2048, 24, 8192, 0), SMOL),
    "SmolLM2-360M-Instruct": (described(49152, 960, 32, 8192, 2), None),
    "SmolLM2-135M-Instruct": (described(49152, 576, 30, 8192, 2), None),
    "Llama-3.1-8B-Instruct": (described(128256, 4096, 32, 131072, LLAMA_ENDS), f"{LLAMA}-Instruct"),
    "Llama-3.1-70B": (described(128256, 8192, 80, 131072, 128001), LLAMA),
    "Llama-3.2-3B-Instruct": (described(128256, 3072, 28, 131072, LLAMA_ENDS), None),
    "Llama-3-8B": (described(128256, 4096, 32, 8192, 128001), None),
    "Mistral-7B, from GGUF": (described(32000, 4096, 32, 32768, 2), None),
    "Qwen2.5-7B": (described(152064, 3584, 28, 131072, 151643, "qwen2"), "Qwen/Qwen2.5-0.5B"),
    "Qwen3-30B-A3B": (described(151936, 2048, 48, 40960, 151645, "qwen3_moe"), "Qwen/Qwen3-0.6B"),
    "Qwen3.5-9B": (described(248320, 4096, 32, 262144, 248044, "qwen3_5"), "Qwen/Qwen3.5-0.8B"),
    "Qwen3.5-2B": (described(248320, 2048, 24, 262144, 248044, "qwen3_5"), None),
    "gpt2-xl": (described(50257, 1600, 48, 1024, 50256, "gpt2"), "distilbert/distilgpt2"),
    "gpt2": (described(50257, 768, 12, 1024, 50256, "gpt2"), None),
    "opt-6.7b": (described(50272, 4096, 32, 2048, 2, "opt"), "facebook/opt-125m"),
    "another vocabulary": (described(32000, 2048, 24, 8192, 2), None),
    "another architecture": (described(49152, 2048, 24, 8192, 2, "granite"), None),
}


@pytest.mark.parametrize("model", MODELS)
def test_a_known_draft_goes_by_the_config(model):
    description, draft = MODELS[model]
    assert known_draft_for(*description) == draft


@pytest.fixture
def make_known(monkeypatch):
    """Enters the tiny target in the table, with the draft given."""

    def make(draft):
        series = replace(
            known_drafts._SERIES[0],
            vocab_sizes=[SHAPE["vocab_size"]],
            shapes=[(SHAPE["hidden_size"], SHAPE["num_hidden_layers"])],
            tuned=(END_TOKEN, str(draft)),
        )
        monkeypatch.setattr(known_drafts, "_SERIES", (series,))

    return make


def test_a_folder_and_its_gguf_file_have_the_same_known_draft(target, tmp_path, make_known):
    make_known("owner/tiny")
    for path in (target, write_gguf(tmp_path / "model.gguf", target)):
        checkpoint = open_checkpoint(str(path), parse_config)
        assert known_draft_for(build_model(checkpoint), checkpoint) == "owner/tiny"


def named(name, is_from_the_hub):
    files = {"path": Path(name), "weight_files": (), "config": {}, "tensors": {}}
    return Checkpoint(name=name, is_from_the_hub=is_from_the_hub, **files)


@pytest.mark.parametrize(
    "name",
    [
        "Qwen/Qwen3-8B",
        "unsloth/Qwen3-8B-GGUF:UD-Q4_K_XL",
        "bartowski/Qwen_Qwen3-8B-GGUF:Q4_K_M",
        "owner/Qwen3-8B-GGUF:folder/file.gguf",
        "/models/Qwen3-8B",
        "/models/qwen3-8b.Q4_K_M.gguf",
        "/models/Qwen3-8B-BF16-00001-of-00002.gguf",
    ],
)
def test_a_published_head_goes_by_the_name_and_the_device(name):
    checkpoint = named(name, is_from_the_hub=not name.startswith("/"))
    eagle3, dflash = (f"RedHatAI/Qwen3-8B-speculator.{kind}" for kind in ("eagle3", "dflash"))
    assert published_heads_for(checkpoint, on_gpu=False) == [eagle3, dflash]
    assert published_heads_for(checkpoint, on_gpu=True) == [dflash, eagle3]


@pytest.mark.parametrize(
    "name", ["Qwen/Qwen3-8B-Base", "owner/Qwen3-8B-abliterated-GGUF", "owner/sql_Qwen3-8B"]
)
def test_a_fine_tune_gets_no_head_of_its_base(name):
    assert published_heads_for(named(name, is_from_the_hub=True), on_gpu=False) == []
