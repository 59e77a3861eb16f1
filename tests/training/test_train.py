"""`outrider train`, and the head that it leaves, on a tiny model."""

import contextlib
import io
import json
import random
import shutil
from dataclasses import replace
from functools import partial
from itertools import count
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

from outrider import LLM, SamplingParams
from outrider.api.config import Config
from outrider.api.errors import ModelError
from outrider.cli import main
from outrider.cli.commands.train import _own_prompts
from outrider.loading import draft_choice
from outrider.loading.head_store import read_head_config
from outrider.loading.plan import plan_load
from outrider.models.heads import self_taught
from outrider.speculation.drafters.interface import DraftQuery
from outrider.system.disk_cache import CacheOrigin
from outrider.training import learner, trainer, writer
from outrider.training.corpus import Corpus, Transcript
from outrider.training.examples import Guesses
from outrider.training.head_files import read_weights
from tests.support.checkpoints import edit_json, write_folder
from tests.support.gguf_files import write_gguf
from tests.support.modern.cases import MODERN_CASES
from tests.support.running import TORCH, bare_sequence, essence, loaded, random_tokens, serving

SECRET = "the rider 7 1 3 9 5 crosses"
FAMILIES = ["gemma4 with shared layers", "gpt_oss", "qwen3.5", "glm5_next"]


@pytest.fixture(scope="module")
def home(tmp_path_factory, cache):
    """Give the module heads and a corpus of its own, and the run's compiled kernels."""
    folder = tmp_path_factory.mktemp("home")
    (folder / "cache").mkdir()
    (cache / "kernels").mkdir(exist_ok=True)
    (folder / "cache/kernels").symlink_to(cache / "kernels")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OUTRIDER_CACHE", str(folder / "cache"))
        patch.setenv("OUTRIDER_HEADS", str(folder / "heads"))
        yield folder


@pytest.fixture(scope="module")
def model(home):
    return write_folder(home / "model", initializer_range=0.05)


def train(*arguments):
    """Run the command on a clock that moves a tenth of a second each time that it is read."""
    clock, output = SimpleNamespace(monotonic=count(0, 0.1).__next__), io.StringIO()
    with (
        mock.patch.object(trainer, "time", clock),
        mock.patch.object(learner, "time", clock),
        mock.patch.object(writer, "random", SimpleNamespace(Random=partial(random.Random, 0))),
        mock.patch("numpy.random.default_rng", partial(np.random.default_rng, 0)),
        mock.patch("signal.signal"),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
    ):
        main.run(["train", *map(str, arguments), "--threads", "1"], {})
    return output.getvalue()


@pytest.fixture(scope="module")
def trained(home, model):
    (prompts := home / "prompts.jsonl").write_text(json.dumps({"prompt": SECRET}))
    options = "--prompts", prompts, "--out", home / "shared", "--quantization", "none"
    report = train(model, "--minutes", 0.8, *options)
    [folder] = (home / "heads").iterdir()
    return SimpleNamespace(report=report, folder=folder, config=read_head_config(folder))


@pytest.fixture(scope="module")
def transcripts(home, model, trained):
    [path] = (home / "cache/training").glob("*.bin")
    with contextlib.closing(Corpus(path, CacheOrigin(*[str(model)] * 2), 10**9)) as corpus:
        return list(corpus)


def test_the_report_gives_the_accuracy_the_place_and_the_gain(trained):
    assert f"{trained.config.first_guess_accuracy:.1%} of first guesses" in trained.report
    assert f"The head is in {trained.folder}" in trained.report
    assert "times as fast as plain" in trained.report


def test_the_corpus_has_the_targets_own_states_and_probabilities(model, transcripts):
    reference = transformers.AutoModelForCausalLM.from_pretrained(model)
    for each in transcripts[:3]:
        tokens = torch.tensor([[*each.prompt, *each.reply[:-1]]])
        with torch.no_grad():
            output = reference(tokens, output_hidden_states=True)
        rows = slice(len(each.prompt) - 1, None)
        inner, final = (state[0, rows] for state in output.hidden_states[1:])
        expected = torch.cat([torch.nn.functional.rms_norm(inner, [128]), final], 1)
        np.testing.assert_allclose(each.states, expected, atol=0.01)
        top = output.logits[0, rows, :300].log_softmax(1).topk(8).values
        np.testing.assert_allclose(each.top_logprobs, top, atol=0.01)


def test_the_users_prompts_are_learned_from_but_not_stored(model, trained, transcripts):
    with loaded(model, speculation="off") as own:
        assert not any(SECRET in own.tokenizer.decode(each.prompt) for each in transcripts)
    assert trained.config.trained_tokens > 1.2 * sum(len(each.reply) for each in transcripts)
    assert str(model.parent) not in (trained.folder / "config.json").read_text()


@pytest.mark.parametrize("settings", [{"quantization": "none"}, TORCH], ids=["cpu", "torch"])
def test_the_served_head_gives_the_probabilities_that_were_trained(
    model, trained, transcripts, settings
):
    each, at = max(transcripts, key=lambda each: len(each.reply)), 5
    text = [*map(int, each.prompt), *map(int, each.reply)]
    known, served = len(each.prompt) + at + 1, []
    with loaded(model, draft=str(trained.folder), lookup=False, **settings) as own:
        sequence = bare_sequence(text[:known], page_table=own.worker.new_page_table())
        sequence.page_table.reserve(known)
        own.worker.extend(sequence.page_table, text[: known - 1])
        for depth in range(3):
            query = DraftQuery(sequence, text[known : known + depth], 1)
            [proposal] = own.draft.drafter.propose([query])
            served.append((proposal.tokens[0], 1 / (1 + np.exp(-proposal.signals[0][1]))))
    target = plan_load(Config(model=str(model))).target.model
    head, weights = trained.config.head(target.decoder), read_weights(trained.folder)
    pupil = learner.Learner(head, weights, target, transcripts, "cpu")
    ops = pupil._started([(each, at)], dropout=0)
    for depth, (token, probability) in enumerate(served):
        guesses = Guesses.of([(each, at + depth)])
        [row] = pupil._token_weights(pupil._features(ops, guesses), guesses, np.arange(300))
        assert token == row.argmax()
        assert probability == pytest.approx(float(row.max() / row.sum()), rel=0.02)


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_serving_finds_the_head_which_guesses_right_and_changes_no_reply(
    model, trained, temperature
):
    params = SamplingParams(
        max_tokens=60, temperature=temperature, seed=1, logprobs=2, ignore_eos=True
    )
    prompts = [random_tokens(length, length) for length in (1, 20, 20, 440)]
    with serving(model, speculation="fixed", lookup=False, strict_drafters=True) as service:
        fast = service.complete(prompts, params)
        plain = service.complete(prompts, replace(params, speculation="off"))
    assert list(map(essence, fast)) == list(map(essence, plain))
    assert sum(reply.stats.speculation.by_drafter["self-taught"].accepted for reply in fast) > 25


def test_the_head_is_found_for_another_quantization_and_not_for_another_model(
    model, target, trained, tmp_path
):
    twin = write_gguf(tmp_path / "model.gguf", model)
    assert plan_load(Config(model=str(twin))).draft.name == "self-taught"
    assert plan_load(Config(model=str(write_folder(tmp_path, noise=0.1)))).draft is None
    assert plan_load(Config(model=str(model), draft="none")).draft is None


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"format_version": 2}, "format version 2.*upgrade"),
        ({"format_version": "1"}, "format version .1.,.*damaged"),
        ({"hidden_size": 64}, "has shape"),
        ({"aux_layers": [7, -1]}, "does not fit"),
        ({"num_hidden_layers": "many"}, "num_hidden_layers is 'many'"),
    ],
)
def test_a_shared_head_loads_and_a_wrong_one_is_refused(
    home, model, trained, tmp_path, changes, words
):
    copy = shutil.copytree(home / "shared", tmp_path / "head")
    assert plan_load(Config(model=str(model), draft=str(copy))).draft.model.kind == "self-taught"
    edit_json(copy / "config.json", **changes)
    with pytest.raises(ModelError, match=words):
        LLM(model, draft=copy)


def test_bad_arguments_are_refused_before_any_work(cli, home, model, trained, tmp_path):
    (prompts := tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": "a b " * 999}))
    assert "raise --max-model-len" in cli("train", model, "--prompts", prompts)
    assert "--out needs an empty folder" in cli("train", model, "--out", model)
    another = write_folder(tmp_path / "another", noise=0.1)
    assert "--out needs an empty folder" in cli("train", another, "--out", home / "shared")
    assert "too short to train in" in cli("train", model, "--max-model-len", 64)
    assert "--minutes" in cli("train", model, "--minutes", "nan")


def test_an_interrupted_run_keeps_its_text_and_the_better_head(model, trained, transcripts):
    before = (trained.folder / "model.safetensors").read_bytes()
    interrupted = mock.patch.object(learner.Learner, "_loss", side_effect=KeyboardInterrupt)
    untaught = mock.patch.object(learner.Learner, "accuracy", side_effect=[0.5, 0.1])
    with interrupted, untaught, pytest.raises(SystemExit):
        train(model, "--minutes", 0.2)
    assert (trained.folder / "model.safetensors").read_bytes() == before
    resumed = train(model, "--minutes", 0.1).partition("Resuming with the ")[2].split()[0]
    assert int(resumed.replace(",", "")) >= sum(len(each.reply) for each in transcripts)


def test_a_failure_to_read_the_states_ends_the_run(model, trained):
    broken = mock.patch.object(writer, "states_before", side_effect=RuntimeError("no memory"))
    with broken, pytest.raises(SystemExit, match="no memory"):
        train(model, "--minutes", 2)


def test_another_quantization_must_beat_the_head_that_it_would_be_served(model, trained, tmp_path):
    worse = mock.patch.object(learner.Learner, "accuracy", side_effect=[0.5, 0.1])
    with worse, mock.patch("outrider.training.corpus._HELD_OUT_EVERY", 2):
        report = train(twin := write_gguf(tmp_path / "twin.gguf", model), "--minutes", 0.3)
    own = plan_load(Config(model=str(twin))).draft.plan.checkpoint.path
    assert "keeping the earlier head" in report
    assert own != trained.folder
    torch.testing.assert_close(read_weights(own), read_weights(trained.folder))


def test_a_mature_head_is_built_on(model, trained, monkeypatch):
    monkeypatch.setattr(self_taught, "_MATURE_TOKENS", 1)
    before = read_head_config(trained.folder).trained_tokens
    with mock.patch.object(trainer, "initial_weights", side_effect=AssertionError):
        assert "first guesses are right" in train(model, "--minutes", 0.1)
    assert read_head_config(trained.folder).trained_tokens >= before


def test_only_a_mature_head_comes_before_a_sibling(model, draft, trained, monkeypatch):
    monkeypatch.setattr(draft_choice, "known_draft_for", lambda *_: str(draft))
    assert "any other known drafter comes first" in trained.report
    assert plan_load(Config(model=str(model))).draft.name == str(draft)
    monkeypatch.setattr(self_taught, "_MATURE_TOKENS", 1)
    assert plan_load(Config(model=str(model))).draft.name == "self-taught"


def test_a_better_head_in_the_output_folder_is_never_lost(
    cli, model, trained, tmp_path, monkeypatch
):
    out = shutil.copytree(trained.folder, tmp_path / "out")
    edit_json(out / "config.json", trained_tokens=10**6)
    assert "has learned more than" in cli("train", model, "--out", out)

    monkeypatch.setenv("OUTRIDER_HEADS", str(tmp_path / "a new machine"))
    worse = mock.patch.object(learner.Learner, "accuracy", side_effect=[0.5, 0.1])
    with worse, mock.patch("outrider.training.corpus._HELD_OUT_EVERY", 2):
        assert "keeping the earlier head" in train(model, "--minutes", 0.1, "--out", out)
    torch.testing.assert_close(read_weights(out), read_weights(trained.folder))


def test_a_chat_log_gives_its_questions_and_loses_only_what_is_too_long(model, tmp_path):
    question, answer = ({"role": role, "content": "the rider"} for role in ("user", "assistant"))
    entries = {"messages": [question, answer]}, {"prompt": "a b " * 999}
    (log := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, entries)))
    with serving(model, speculation="off") as service:
        assert _own_prompts([log], service.prompts) == [service.prompts.encode_chat([question])]


@pytest.mark.parametrize(("prompts", "held_out"), [(15, 0), (32, 2)])
def test_the_users_prompts_are_held_out_too_if_there_are_enough(tmp_path, prompts, held_out):
    origin = CacheOrigin("model", "model")
    with contextlib.closing(Corpus(tmp_path / "text.bin", origin, 10**6, prompts)) as corpus:
        for number in range(prompts):
            corpus.add(Transcript(*[np.array([number])] * 5), private=True)
        assert len(corpus.split()[1]) == held_out


@pytest.mark.parametrize("family", FAMILIES)
def test_models_with_experts_windows_and_recurrent_layers_teach_a_head(home, family, tmp_path):
    folder = MODERN_CASES[family].write(tmp_path / "model")
    with mock.patch.dict("os.environ", OUTRIDER_HEADS=str(tmp_path / "heads")):
        with mock.patch("outrider.training.corpus._HELD_OUT_EVERY", 2):
            train(folder, "--minutes", 0.3)
        params = SamplingParams(max_tokens=40, temperature=0, logprobs=2, ignore_eos=True)
        with serving(folder, speculation="fixed", lookup=False, strict_drafters=True) as service:
            [fast] = service.complete([random_tokens(20, 0)], params)
            [plain] = service.complete([random_tokens(20, 0)], replace(params, speculation="off"))
    assert essence(fast) == essence(plain)
    assert fast.stats.speculation.by_drafter["self-taught"].drafted


def test_text_that_a_stopped_run_wrote_counts_as_new():
    texts = [mock.Mock(reply=range(100)) for _ in range(3)]
    resumed = SimpleNamespace(
        _head_to_build_on=[SimpleNamespace(trained_tokens=200)],
        _corpus=SimpleNamespace(split=lambda: (texts, [])),
    )
    assert trainer.Trainer._learned_earlier(resumed) == set(texts[:2])


def test_pruning_the_cache_takes_the_text_and_leaves_the_head(
    cli, home, model, trained, transcripts
):
    assert str(trained.folder) in cli("cache", "list")
    assert "training text of" in cli("cache", "prune", model)
    assert f"training text of {model}" not in cli("cache", "list")
    assert read_head_config(trained.folder)
