"""A model's generation config applies alike in the server, in `LLM` and in the terminal."""

import json
import pickle
from dataclasses import replace

import pytest
import torch
import transformers

from outrider import LLM, ModelError, SamplingParams
from outrider.api.params import given_fields
from tests.support.checkpoints import END_TOKEN, edit_json, train_tokenizer
from tests.support.gguf_files import write_gguf
from tests.support.running import FREE_ROWS, FakeDrafter, client_of, serving

TEXT = "the rider"
PROMPT = train_tokenizer().encode(TEXT).ids
MESSAGES = [{"role": "user", "content": TEXT}]
GREEDY = SamplingParams(temperature=0, max_tokens=12)


def configure(folder, **keys):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": END_TOKEN} | keys))
    return folder


def by_transformers(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def without_padding(_tokens, logits):
        logits[:, train_tokenizer().get_vocab_size() :] = -torch.inf
        return logits

    tokens = model.generate(torch.tensor([PROMPT]), logits_processor=[without_padding])
    return tokens[0, len(PROMPT) :].tolist()


@pytest.fixture(scope="module")
def plain(target):
    with LLM(target, quantization="none") as llm:
        return llm.generate(PROMPT, GREEDY)


@pytest.mark.parametrize(
    "keys_for",
    [
        lambda said: {"suppress_tokens": [said[0], said[2], 10**6]},
        lambda said: {"begin_suppress_tokens": [said[0]]},
        lambda said: {"bad_words_ids": [[said[3]], said[1:3]]},
        lambda said: {"bad_words_ids": [[*PROMPT, said[0]]]},
        lambda said: {"bad_words_ids": [[END_TOKEN]], "sequence_bias": [[[END_TOKEN], 99.0]]},
        lambda said: {
            "sequence_bias": [[[said[1], 7], 50.0], [[7], 1.0]],
            "repetition_penalty": 9.0,
        },
        lambda said: {"sequence_bias": [[[END_TOKEN], 99.0]], "min_new_tokens": 4},
        lambda said: {"max_new_tokens": None, "max_length": len(PROMPT) + 5},
    ],
)
def test_replies_are_those_of_transformers_with_drafts_and_without(own_copy, plain, keys_for):
    keys = {"do_sample": False, "max_new_tokens": 12} | keys_for(list(plain.token_ids))
    expected = by_transformers(configure(own_copy, **keys))
    assert expected != list(plain.token_ids)

    def unruly(query):
        return plain.token_ids[len(query.sequence.tokens) - len(PROMPT) :][: query.limit]

    with serving(
        own_copy, [FakeDrafter(unruly)], quantization="none", controls=FREE_ROWS
    ) as service:
        for mode in ("auto", "off"):
            [reply] = service.complete([PROMPT], SamplingParams(speculation=mode))
            assert list(reply.token_ids) == expected


def test_server_llm_and_terminal_agree_and_props_says_how(own_copy, cli):
    suppressed = list(range(3, 300, 2))
    keys = {"temperature": 0.5, "top_k": 3, "repetition_penalty": 1.5, "max_new_tokens": 9}
    configure(own_copy, do_sample=True, suppress_tokens=suppressed, bad_words_ids=[[4, 6]], **keys)
    with LLM(own_copy) as llm:
        completion = llm.generate(TEXT, SamplingParams(seed=1))
        answer = llm.chat(MESSAGES, SamplingParams(seed=1))
        neutral = SamplingParams(seed=1, temperature=1, top_k=0, repetition_penalty=1)
        assert llm.generate(TEXT, neutral).token_ids != completion.token_ids
    assert len(completion.token_ids) == len(answer.token_ids) == 9
    assert not set(suppressed) & {*completion.token_ids, *answer.token_ids}

    with client_of(own_copy) as http:
        reply = http.post("/v1/completions", json={"prompt": TEXT, "seed": 1}).json()
        assert reply["choices"][0]["text"] == completion.text
        reply = http.post("/v1/chat/completions", json={"messages": MESSAGES, "seed": 1}).json()
        assert reply["choices"][0]["message"]["content"] == answer.text
        shown = http.get("/props").json()["default_generation_settings"]["params"]
    expected = {"temperature": 0.5, "top_k": 3, "top_p": 1, "min_p": 0, "repeat_penalty": 1.5}
    expected |= {"max_tokens": 9, "suppress_tokens": suppressed, "bad_words_ids": [[4, 6]]}
    assert expected.items() <= shown.items()
    assert cli("generate", own_copy, TEXT, "--seed", 1) == f"{completion.text}\n"


def test_the_models_stop_strings_hold_beside_a_requests(own_copy, plain):
    stop = next(c for c in plain.text[1:] if c.isascii() and c != plain.text[0])
    with LLM(configure(own_copy, stop_strings=stop), quantization="none") as llm:
        assert llm.generate(PROMPT, replace(GREEDY, stop="??")).text == plain.text.split(stop)[0]
        assert llm.generate(PROMPT, replace(GREEDY, ignore_eos=True)).text == plain.text


def test_a_requests_lengths_beat_the_models(own_copy):
    with LLM(configure(own_copy, min_new_tokens=5, max_new_tokens=6)) as llm:
        assert len(llm.generate(PROMPT, SamplingParams(max_tokens=2)).token_ids) == 2
        assert len(llm.generate(PROMPT, replace(GREEDY, ignore_eos=True)).token_ids) == 12


def test_a_limit_caps_what_a_request_asks_for(target):
    with client_of(target, max_tokens_limit=3) as http:
        for asked, expected in [(2, 2), (50, 3), (-1, 3), (None, 3)]:
            body = {"prompt": TEXT, "max_tokens": asked, "ignore_eos": True}
            usage = http.post("/v1/completions", json=body).json()["usage"]
            assert usage["completion_tokens"] == expected


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"no_repeat_ngram_size": 3, "num_beams": 4}, "num_beams 4, no_repeat_ngram_size 3 cannot"),
        ({"eta_cutoff": 0.5}, "eta_cutoff 0.5 cannot"),
        ({"top_p": "high"}, "top_p: Input should be a valid number"),
        ({"top_p": 2}, "top_p must be a number from 0 to 1"),
        ({"bad_words_ids": [5]}, "bad_words_ids: Input should be a valid list"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(own_copy, cli, keys, said):
    with pytest.raises(ModelError, match=f"generation_config.json of .*{said}.*config none"):
        LLM(configure(own_copy, **keys))
    assert said in cli("inspect", own_copy)


def test_the_file_can_be_set_aside(own_copy, plain):
    configure(own_copy, num_beams=4, suppress_tokens=list(plain.token_ids))
    with LLM(own_copy, quantization="none", generation_config="none") as llm:
        assert llm.generate(PROMPT, GREEDY).token_ids == plain.token_ids


def test_an_old_models_config_json_counts_but_not_its_boilerplate(own_copy):
    (own_copy / "generation_config.json").unlink()
    boilerplate = transformers.GenerationConfig._get_default_generation_params()
    edit_json(own_copy / "config.json", **boilerplate | {"top_p": 0.5, "suppress_tokens": [9]})
    with serving(own_copy) as service:
        assert service.model.defaults == {"top_p": 0.5, "repetition_penalty": 1}
        assert list(service.model.rules.biases.biases) == [(9,)]


def test_a_gguf_files_keys_count(target, tmp_path):
    def edit(writer):
        writer.add_sampling_penalty_repeat(1.5)
        writer.add_sampling_penalty_last_n(8)
        writer.add_sampling_sequence("penalties;top_k;temperature")
        writer.add_array("tokenizer.ggml.suppress_tokens", [5, 6])

    write_gguf(tmp_path / "a.gguf", target, edit=edit)
    with client_of(tmp_path / "a.gguf") as http:
        shown = http.get("/props").json()["default_generation_settings"]["params"]
    assert (shown["repeat_penalty"], shown["repeat_last_n"]) == (1.5, 8)
    assert (shown["samplers"][-1], shown["suppress_tokens"]) == ("temperature", [5, 6])

    write_gguf(tmp_path / "b.gguf", target, edit=lambda writer: writer.add_sampling_mirostat(3))
    with pytest.raises(ModelError, match="mirostat must be a whole number from 0 to 2"):
        LLM(tmp_path / "b.gguf")


def test_a_field_stays_unset_in_a_copy():
    params = pickle.loads(pickle.dumps(replace(SamplingParams(top_p=1.0), seed=1)))
    assert given_fields(params).keys() & {"temperature", "top_p", "top_k"} == {"top_p"}
