"""Which draft `auto` picks."""

from dataclasses import replace
from pathlib import Path

import pytest

from outrider import LLM, SamplingParams
from outrider.models.registry import parse_config
from outrider.service import siblings
from outrider.service.siblings import sibling_of
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.locate import open_checkpoint
from tests.support.checkpoints import END_TOKEN, SHAPE, train_tokenizer, write_gguf
from tests.support.running import essence, run_cli

SMOL = "HuggingFaceTB/SmolLM2-135M"
LLAMA = "meta-llama/Llama-3.2-1B"
LLAMA_ENDS = [128001, 128008, 128009]


def described(vocabulary, width, layers, context, ends, model_type="llama"):
    config = {
        "model_type": model_type,
        "vocab_size": vocabulary,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "max_position_embeddings": context,
        "eos_token_id": ends,
    }
    name = "HuggingFaceTB/SmolLM2-1.7B-Instruct"  # which must count for nothing
    return Checkpoint(name=name, path=Path(name), weight_files=(), config=config, tensors={})


MODELS = {
    "SmolLM2-1.7B-Instruct": (described(49152, 2048, 24, 8192, 2), f"{SMOL}-Instruct"),
    "SmolLM2-1.7B": (described(49152, 2048, 24, 8192, 0), SMOL),
    "SmolLM2-360M-Instruct": (described(49152, 960, 32, 8192, 2), None),
    "SmolLM2-135M-Instruct": (described(49152, 576, 30, 8192, 2), None),
    "Llama-3.1-8B-Instruct": (described(128256, 4096, 32, 131072, LLAMA_ENDS), f"{LLAMA}-Instruct"),
    "Llama-3.1-70B": (described(128256, 8192, 80, 131072, 128001), LLAMA),
    "Llama-3.2-3B-Instruct": (described(128256, 3072, 28, 131072, LLAMA_ENDS), None),
    "Llama-3-8B": (described(128256, 4096, 32, 8192, 128001), None),
    "another vocabulary": (described(32000, 2048, 24, 8192, 2), None),
    "another architecture": (described(49152, 2048, 24, 8192, 2, "granite"), None),
}


@pytest.mark.parametrize("model", MODELS)
def test_a_sibling_goes_by_the_config(model):
    checkpoint, sibling = MODELS[model]
    assert sibling_of(checkpoint) == sibling


@pytest.fixture
def make_sibling(monkeypatch):
    """Enters the tiny target in the table, with the draft given."""

    def make(draft):
        shape = tuple(SHAPE[field] for field in siblings._SHAPE_FIELDS)
        family = replace(
            siblings._FAMILIES[0], targets=(shape,), end_of_turn=END_TOKEN, instruct=str(draft)
        )
        monkeypatch.setattr(siblings, "_FAMILIES", (family,))

    return make


def test_a_folder_and_its_gguf_file_have_the_same_sibling(target, tmp_path, make_sibling):
    make_sibling("owner/tiny")
    for path in (target, write_gguf(tmp_path / "model.gguf", target)):
        assert sibling_of(open_checkpoint(str(path), parse_config)) == "owner/tiny"


PROMPT = "the rider rides ahead of the herd and the rider rides"
GREEDY = SamplingParams(max_tokens=30, temperature=0, ignore_eos=True)


def test_auto_drafts_with_the_sibling(target, draft, make_sibling):
    make_sibling(draft)
    with LLM(target, draft="auto", speculation="fixed", lookup=False) as llm:
        counts = llm.generate(PROMPT, GREEDY).stats.speculation.by_drafter
    assert counts[str(draft)].accepted > 0


@pytest.mark.parametrize("fault", ["truncated", "another vocabulary"])
def test_auto_falls_back_to_lookup(target, own_copy, make_sibling, caplog, fault):
    if fault == "truncated":
        (own_copy / "model.safetensors").write_bytes(b"")
    else:
        train_tokenizer("quite other words " * 9).save(str(own_copy / "tokenizer.json"))
    make_sibling(own_copy)
    with LLM(target, draft="auto", speculation="fixed") as llm:
        reply = llm.generate(PROMPT, GREEDY)
    with LLM(target, speculation="off") as llm:
        assert essence(reply) == essence(llm.generate(PROMPT, GREEDY))
    assert str(own_copy) not in reply.stats.speculation.by_drafter
    assert str(own_copy) in caplog.text


def test_auto_runs_a_model_without_a_known_sibling(target):
    result = run_cli("generate", target, PROMPT, "--draft", "auto", "--max-tokens", 5)
    assert result.returncode == 0, result.stderr
    assert "no small sibling" in result.stderr
