"""How a head is found, checked against its target, and refused."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from outrider import LLM, ConfigError, ModelError, SamplingParams
from outrider.api.config import Config
from outrider.loading.plan import plan_load
from outrider.models.heads.kinds import kind_of
from outrider.models.heads.registry import check_config
from outrider.weights.locate import open_checkpoint
from outrider.worker.head_worker import HeadWorker
from tests.support.checkpoints import edit_json, train_tokenizer, write_folder
from tests.support.fake_hub import REPOSITORY
from tests.support.gguf_files import write_gguf
from tests.support.heads import gguf_twins
from tests.support.heads.cases import TARGET_LAYERS
from tests.support.running import client_of, loaded

PARAMS = SamplingParams(max_tokens=30, temperature=0, ignore_eos=True)
ALONE = {"speculation": "fixed", "lookup": False}


@pytest.fixture
def copy_of(head_named, tmp_path):
    return lambda name: shutil.copytree(head_named(name).path, tmp_path / "head")


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    edit(tensors := {name: each.clone() for name, each in load_file(path).items()})
    path.unlink()
    save_file(tensors, path)


def drafts_of(*arguments, **settings):
    """Who drafted, and the most in one step."""
    with LLM(*arguments, **ALONE | settings) as llm:
        stats = llm.generate("the rider", PARAMS).stats.speculation
    return list(stats.by_drafter), len(stats.by_position)


@pytest.mark.parametrize(
    ("name", "most"),
    [("dflash2", 7), ("dspark", 7), ("dflash, all defaults", 15), ("speculators eagle3", 5)],
)
def test_a_fixed_length_is_by_default_the_heads_own(head_named, name, most):
    head = head_named(name)
    assert drafts_of(head.target, draft=head.path) == ([str(head.path)], most)


def test_a_block_head_drafts_no_further_than_its_block(head_named):
    head = head_named("dflash2")
    assert drafts_of(head.target, draft=head.path, max_draft_tokens=20)[1] == 7


def test_an_mtp_layer_needs_no_flag_and_can_be_left_out_or_replaced(head_named, draft):
    model = head_named("mtp").target
    assert drafts_of(model) == drafts_of(model, draft="auto") == (["mtp"], 4)
    assert drafts_of(model, draft="mtp") == (["mtp"], 4)
    assert drafts_of(model, draft="none") == ([], 0)
    assert drafts_of(model, draft=draft)[0] == [str(draft)]


def test_a_broken_mtp_layer_is_left_out_with_a_warning(copy_of, caplog):
    edit_tensors(model := copy_of("mtp"), lambda held: held.pop("model.layers.3.eh_proj.weight"))
    assert drafts_of(model) == ([], 0)
    assert "eh_proj" in caplog.text


def test_a_speculators_head_brings_its_own_target(head_named, draft):
    head = head_named("speculators eagle3")
    assert drafts_of(head.path) == ([str(head.path)], 5)
    with LLM(head.path) as both, LLM(head.target) as target:
        assert both.generate("the", PARAMS).text == target.generate("the", PARAMS).text
    with pytest.raises(ConfigError, match="no place for --draft"):
        LLM(head.path, draft=draft)


def test_a_head_that_names_no_usable_target_is_no_model(head_named, copy_of):
    with pytest.raises(ModelError, match=r"is a draft head \(DFlash2\); give the model that"):
        LLM(head_named("dflash2").path)
    folder = copy_of("speculators eagle3")
    edit_json(folder / "config.json", speculators_config={"verifier": {"name_or_path": "/gone"}})
    with pytest.raises(ModelError, match="whose target cannot be used: model '/gone' not found"):
        LLM(folder)


def test_without_a_head_a_pass_does_no_more_than_before(head_named):
    head = head_named("dflash2")
    with loaded(head.target) as alone, loaded(head.target, draft=str(head.path)) as tapped:
        own, with_head = alone.runner.table.kernels, tapped.runner.table.kernels
    assert len(own) == alone.runner.own_calls == tapped.runner.own_calls < len(with_head)


@pytest.mark.parametrize(
    ("name", "shape", "difference"),
    [
        ("dflash2", {"hidden_size": 64}, "a hidden size of 128, and the target's is 64"),
        ("dflash2", {"num_hidden_layers": 9}, "expects 8 layers, and the target has 9"),
        ("eagle3", {"hidden_size": 64}, "a hidden size of 128, and the target's is 64"),
        (
            "speculators eagle3, norm before fc",
            {"num_hidden_layers": 6},
            "after 7 layers, and the target has 6; it was made for /",
        ),
    ],
)
def test_a_mismatch_says_what_differs(head_named, tmp_path, name, shape, difference):
    other = write_folder(tmp_path, **{"num_hidden_layers": TARGET_LAYERS} | shape)
    with pytest.raises(ModelError, match=f"does not fit .*{difference}"):
        LLM(other, draft=head_named(name).path)


def test_a_tokenizer_that_comes_with_a_head_must_be_the_targets(copy_of, deep_target):
    folder = copy_of("dflash2")
    train_tokenizer("quite other words " * 9).save(str(folder / "tokenizer.json"))
    with pytest.raises(ModelError, match="tokens differ"):
        LLM(deep_target, draft=folder)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("dflash", {"vocab_size": 32000}, "vocabulary has 32000 tokens, and the target's 320"),
        ("dflash", {"dflash_config": {}}, "mask_token_id"),
        ("dflash", {"dflash_config": {"mask_token_id": 3}}, "fc.weight"),
        ("dflash", {"block_size": 1}, "block_size"),
        ("dflash", {"attention_sink_bias": True}, "attention_sink_bias"),
        ("dflash", {"projector_type": "domino"}, "projector_type"),
        ("dspark", {"markov_head_type": "rnn"}, "markov_head_type is 'rnn'"),
        ("dspark", {"markov_rank": 0}, "markov_w1"),
        ("dspark", {"architectures": ["Gemma4DSparkModel"]}, "DFlash with Gemma 4's layers"),
        ("eagle3", {"architectures": ["Gemma4Eagle3Model"]}, "EAGLE-3 with Gemma 4's layers"),
        ("dflash with a window", {"sliding_window": 3}, "shorter than block_size"),
        ("dflash2", {"draft_vocab_size": 200}, "cannot have a reduced vocabulary"),
        ("speculators eagle3", {"speculators_model_type": "mlp"}, "of the kind 'mlp'"),
        ("eagle3", {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
        ("speculators eagle3", {"norm_before_fc": True}, "input_norm"),
    ],
)
def test_a_bad_config_is_refused_by_its_cause(copy_of, deep_target, name, changes, cause):
    edit_json((folder := copy_of(name)) / "config.json", **changes)
    with pytest.raises(ModelError, match=cause):
        LLM(deep_target, draft=folder)


@pytest.mark.parametrize(
    ("offsets", "cause"),
    [
        (torch.full((200,), 121), "names the token 320, outside"),
        (torch.full((200,), -1), "names the token -1, outside"),
        (-torch.arange(200), "names a token twice"),
        (torch.zeros(200), "must hold integers"),
        (torch.zeros(199, dtype=torch.int64), "d2t"),
    ],
)
def test_a_bad_reduced_vocabulary_is_refused(copy_of, deep_target, offsets, cause):
    edit_tensors(folder := copy_of("speculators eagle3"), lambda held: held.update(d2t=offsets))
    with pytest.raises(ModelError, match=cause):
        LLM(deep_target, draft=folder)


def head_of(target, folder):
    return plan_load(Config(model=str(target), draft=str(folder))).draft.model.head


@pytest.mark.parametrize(("ids", "aux_layers"), [([1, 3, 4], (2, 4, 5)), ([2, 3, 4], (2, 3, 4))])
def test_specforges_ids_name_the_outputs_of_layers(copy_of, deep_target, ids, aux_layers):
    nested = {"eagle_aux_hidden_state_layer_ids": ids}
    edit_json((folder := copy_of("eagle3")) / "config.json", eagle_config=nested)
    assert head_of(deep_target, folder).aux_layers == aux_layers


@pytest.mark.parametrize(("name", "windows"), [("eagle3", [16]), ("dflash", [None, 16])])
def test_a_window_needs_no_layer_types(copy_of, deep_target, name, windows):
    window = {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}
    edit_json((folder := copy_of(name)) / "config.json", layer_types=None, **window)
    assert [layer.attention.window for layer in head_of(deep_target, folder).layers] == windows


def test_dflash_is_known_by_its_settings_alone(copy_of, deep_target):
    edit_json((folder := copy_of("dflash")) / "config.json", architectures=["Qwen3ForCausalLM"])
    assert head_of(deep_target, folder).block.size == 8


def test_a_speculators_dspark_head_drafts_from_its_anchor_only_if_it_says_so(copy_of, deep_target):
    folder = copy_of("speculators dspark, reduced, with a shortlist")
    edit_json(folder / "config.json", sample_from_anchor=None)
    assert not head_of(deep_target, folder).block.anchor_drafts


def test_dspark_in_a_gguf_file_is_refused(head_named, tmp_path):
    head = head_named("dflash")
    checkpoint = open_checkpoint(
        str(gguf_twins.write_twin(tmp_path / "h.gguf", head)), check_config
    )
    tensors = {**checkpoint.tensors, "markov_w1.weight": checkpoint.tensors["fc.weight"]}
    with pytest.raises(ModelError, match="DSpark in a GGUF file"):
        kind_of(replace(checkpoint, tensors=tensors))


def test_a_mask_embedding_of_its_own_is_refused(copy_of, deep_target):
    ((folder := copy_of("dflash")) / "mask_embedding.pt").touch()
    with pytest.raises(ModelError, match="mask embedding of its own"):
        LLM(deep_target, draft=folder)


def test_one_repository_may_hold_a_model_and_its_head(head_named, hub, tmp_path):
    head, folder = head_named("dflash"), tmp_path / "repository"
    folder.mkdir()
    write_gguf(folder / "m-F16.gguf", head.target)
    gguf_twins.write_twin(folder / "dflash-m-F16.gguf", head)
    hub.publish(folder)
    assert drafts_of(f"{REPOSITORY}:F16", draft=REPOSITORY) == ([REPOSITORY], 7)


def test_a_block_runs_once_in_a_step_however_its_answer_is_cut(head_named, monkeypatch):
    head, starts, forward = head_named("dflash2"), [], HeadWorker.forward

    def noted(worker, segments, readout):
        starts.extend(segment.start for segment in segments)
        return forward(worker, segments, readout)

    with client_of(head.target, draft=str(head.path), **ALONE) as client:
        monkeypatch.setattr(HeadWorker, "forward", noted)
        body = {"prompt": "the", "max_tokens": 30, "temperature": 0, "guided_regex": "(ab|c ){40}"}
        client.post("/v1/completions", json=body).raise_for_status()
    assert len(starts) == len(set(starts)) > 0


def test_a_mask_token_must_have_an_embedding(copy_of, deep_target):
    path = copy_of("dflash") / "config.json"
    settings = json.loads(path.read_text())["dflash_config"]
    edit_json(path, dflash_config=settings | {"mask_token_id": 320})
    with pytest.raises(ModelError, match="mask token 320 has no embedding"):
        LLM(deep_target, draft=path.parent)


@pytest.mark.parametrize("name", ["dflash2", "eagle3"])
def test_a_head_on_the_hub_is_checked_before_it_is_downloaded(
    head_named, hub, target, name, tmp_path
):
    def downloaded():
        return [path for path in tmp_path.rglob("*") if path.suffix in (".bin", ".safetensors")]

    head = head_named(name)
    hub.publish(head.path)
    with pytest.raises(ModelError, match="does not fit"):
        LLM(target, draft=REPOSITORY)
    assert not downloaded()
    assert drafts_of(head.target, draft=REPOSITORY)[0] == [REPOSITORY]
    assert downloaded()


def test_inspect_and_prepare_know_heads(cli, head_named, tmp_path):
    head = head_named("dflash2")
    for path in (head.path, gguf_twins.write_twin(tmp_path / "head.gguf", head)):
        report = cli("inspect", head.target, "--draft", path)
        assert "head: 2 layers, hidden size 128, vocabulary 320, 7 draft tokens a pass" in report
        assert "Reads         the target's hidden states after 2, 4, 6 layers" in report
    assert "Draft         the model's own MTP layer" in cli("inspect", head_named("mtp").target)
    assert cli("prepare", head.target, "--draft", head.path) == ""
    assert str(head.path) in cli("cache", "list")
