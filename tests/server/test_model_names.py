"""A request for another model gets a 404, and a mere label is answered."""

import anthropic
import openai
import pytest

from outrider import RequestError
from outrider.api.config import Config
from outrider.server.dialects.model_names import require_served
from outrider.server.http.app import POST_ROUTES

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
FORMS = [
    SMALL,
    "/models/SmolLM2-135M-Instruct/",
    "/models/SmolLM2-135M-Instruct-Q8_0.gguf",
    "/models/SmolLM2-135M-Instruct/model.gguf",
    "bartowski/SmolLM2-135M-Instruct-GGUF:Q8_0",
    "bartowski/SmolLM2-135M-Instruct-GGUF:SmolLM2-135M-Instruct.Q8_0-00001-of-00002.gguf",
    "/hub/models--HuggingFaceTB--SmolLM2-135M-Instruct/snapshots/12fd25f",
]
LABELS = [None, "", "default", "gpt-4o", "gpt-3.5-turbo", "claude-sonnet-4-5[1m]", "llama3", "x"]
LABELS += ["openai/gpt-4o", "anthropic/claude-opus-4", "models/gemini-2.5-pro", "local-model"]
LABELS += ["openai/my-model", "outrider/default", "litellm_proxy/gpt-4o", "openrouter/auto", "N/A"]
OWN_NAMES = [SMALL, SMALL.lower(), f"openai/{SMALL}", "SmolLM2-135M-Instruct", "smollm2:135m"]
OWN_NAMES += ["SmolLM2-135M-Instruct-Q8_0.gguf", "openai/SmolLM2-135M-Instruct"]
OTHERS = [LARGE, f"openai/{LARGE}", "HuggingFaceTB/SmolLM2-135M", "openai/gpt-oss-20b", "a/b"]
OTHERS += ["google/flan-t5-base", "openai/SmolLM2-1.7B-Instruct", "openrouter/qwen/qwen3-coder"]
OTHERS += ["SmolLM2-1.7B-Instruct", "SmolLM2-1.7B-Instruct-Q8_0.gguf", "other.GGUF", "qwen3:8b"]
OTHERS += ["/models/other", "./other", r"C:\models\other", "openai-community/gpt2", "a/" * 10**5]


@pytest.mark.parametrize("served", FORMS)
def test_labels_and_its_own_names_pass_and_other_models_do_not(served):
    config = Config(model=served)
    for name in (served, *LABELS, *OWN_NAMES):
        require_served(name, config)
    for name in OTHERS:
        with pytest.raises(RequestError, match=f"this server has {served}$"):
            require_served(name, config)


@pytest.mark.parametrize(
    ("served", "other"),
    [
        (SMALL, "somebody/SmolLM2-135M-Instruct"),
        ("o/Tiny-1B-GGUF:Q8_0", "o/Tiny-1B-GGUF:Q4_K_M"),
        ("/m/Tiny-1B/Tiny-1B-Q8_0.gguf", "Tiny-1B-Q4_K_M.gguf"),
        ("/m/Tiny-1B/Tiny-1B-Q8_0.gguf", "Tiny-1B-Q4_K_M"),
    ],
)
def test_another_owner_or_quantization_is_another_model(served, other):
    with pytest.raises(RequestError):
        require_served(other, Config(model=served))


def test_served_names_pass_and_are_what_is_listed():
    config = Config(model=SMALL, served_model_names=["a/b", "smol"])
    for name in ("a/b", "smol", SMALL):
        require_served(name, config)
    with pytest.raises(RequestError, match=r"this server has a/b, smol$"):
        require_served(LARGE, config)


def test_every_route_that_takes_a_model_gives_the_404(http):
    fields = {"/detokenize": {"tokens": [5]}}
    fields["/infill"] = {"input_prefix": "a", "input_suffix": "b"}
    fields |= {each: {"query": "a", "documents": ["b"]} for each in POST_ROUTES if "rerank" in each}
    for route, shape in POST_ROUTES.items():
        chats = "messages" in shape.model_fields
        usual = {"messages": [{"role": "user", "content": "a"}]} if chats else {"prompt": "a"}
        usual = {"input": "a"} if "input" in shape.model_fields else usual
        response = http.post(route, json={"model": LARGE} | fields.get(route, usual))
        assert (route, response.status_code) == (route, 404)
    assert http.get(f"/v1/models/{LARGE}").status_code == 404
    assert http.get("/v1/models/gpt-4o").status_code == 200


def test_the_sdks_raise_their_own_error(url, service):
    ask = {"model": LARGE, "max_tokens": 1, "messages": [{"role": "user", "content": "a"}]}
    with openai.OpenAI(base_url=f"{url}/v1", api_key="k") as client:
        with pytest.raises(openai.NotFoundError, match=service.model.config.name) as failure:
            client.chat.completions.create(**ask, stream=True)
        assert (failure.value.code, failure.value.param) == ("model_not_found", "model")
    client = anthropic.Anthropic(base_url=url, api_key="k")
    with client, pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        client.messages.create(**ask)
