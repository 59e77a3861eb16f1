"""SmolLM2-135M-Instruct against transformers. Run with -s to see the quality figures."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
import transformers
from scipy import special

from outrider import LLM, SamplingParams
from outrider.text.tokenizer_files.folder_tokenizer import load_folder_tokenizer
from outrider.text.tokenizer_files.gguf_tokenizer import load_gguf_tokenizer
from outrider.weights.locate import download, open_checkpoint
from tests.support.gguf_files import write_gguf
from tests.support.running import (
    FREE_ROWS,
    INSTRUCTION_SETS,
    TORCH,
    client_of,
    essence,
    loaded,
    run_in_chunks,
    server_process,
)

pytestmark = pytest.mark.real_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The quality figures in the docs are measured on exactly these prompts.
QUESTIONS = (
    "Why do cities near the sea have milder winters than cities inland?",
    "Write a short letter asking a landlord to repair a leaking tap.",
    "I have eggs, rice and spinach. Suggest a dinner and tell me how to cook it.",
    "Explain the difference between a process and a thread to a new programmer.",
)
CODE = '''def summarize_orders(orders, minimum):
    """Add up each customer's orders, leaving out the small ones."""
    totals = {}
    for order in orders:
        if order["amount"] < minimum:
            continue
        customer = order["customer"]
        totals[customer] = totals.get(customer, 0) + order["amount"]
    return sorted(totals.items(), key=lambda item: item[1], reverse=True)
'''
EDITS = ("Rename `totals` to `spent`.", "Give `minimum` a default of 10.", "Add type hints.")
EDIT_PROMPTS = [f"```python\n{CODE}```\n{edit} Reply with the whole function." for edit in EDITS]
CONVERSATIONS = [[{"role": "user", "content": text}] for text in (*QUESTIONS, *EDIT_PROMPTS)]
REPLY_TOKENS = 96


@pytest.fixture(scope="module")
def folder():
    return download(open_checkpoint(MODEL, lambda *_: None)).path


@pytest.fixture(scope="module")
def oracle(folder):
    """For each conversation: its tokens with the greedy reply, their logits, the reply's text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompts = tokenizer.apply_chat_template(
        CONVERSATIONS, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    rows = model.generate(**prompts, do_sample=False, max_new_tokens=REPLY_TOKENS).tolist()
    results = []
    for row, mask in zip(rows, prompts["attention_mask"].tolist(), strict=True):
        prompt, reply = row[mask.index(1) : len(mask)], row[len(mask) :]
        if tokenizer.eos_token_id in reply:  # padding follows
            reply = reply[: reply.index(tokenizer.eos_token_id) + 1]
        with torch.no_grad():
            logits = model(torch.tensor([prompt + reply])).logits[0].numpy()
        results.append((prompt + reply, logits, tokenizer.decode(reply, skip_special_tokens=True)))
    return results


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_unquantized_logits_match(oracle, isa):
    with loaded(MODEL, quantization="none", instruction_set=isa, speculation="off") as model:
        worst = max(
            np.abs(run_in_chunks(model.runner, tokens) - expected).max()
            for tokens, expected, _ in oracle
        )
    print(f"\n{isa}: the largest difference in a logit is {worst:.1e}")
    assert worst < 2e-3


def test_unquantized_greedy_text_is_the_same(oracle):
    params = SamplingParams(max_tokens=REPLY_TOKENS, temperature=0)
    with LLM(MODEL, quantization="none") as llm, ThreadPoolExecutor(len(CONVERSATIONS)) as callers:
        texts = list(callers.map(lambda messages: llm.chat(messages, params).text, CONVERSATIONS))
    assert texts == [text for *_, text in oracle]


def test_the_torch_back_end_serves_the_same_greedy_text(oracle, folder):
    with client_of(folder, **TORCH) as http:
        body = {"messages": CONVERSATIONS[0], "max_tokens": REPLY_TOKENS, "temperature": 0}
        [choice] = http.post("/v1/chat/completions", json=body).json()["choices"]
    assert choice["message"]["content"] == oracle[0][2]


@pytest.mark.parametrize(
    ("quantization", "least_agreement", "most_divergence"),
    [("q8_0", 0.95, 0.01), ("q4_0", 0.75, 0.35)],
)
def test_quantized_quality(oracle, quantization, least_agreement, most_divergence):
    agreements, divergences = [], []
    with loaded(MODEL, quantization=quantization, speculation="off") as model:
        for tokens, expected, _ in oracle:
            actual = run_in_chunks(model.runner, tokens)
            p, q = special.log_softmax(expected, axis=1), special.log_softmax(actual, axis=1)
            agreements.extend(actual.argmax(1) == expected.argmax(1))
            divergences.extend((np.exp(p) * (p - q)).sum(1))
    agreement, divergence = np.mean(agreements), np.mean(divergences)
    print(f"\n{quantization}: top-1 {agreement:.1%}, KL {divergence:.4f}, {len(agreements)} tokens")
    assert agreement > least_agreement
    assert divergence < most_divergence


@pytest.fixture(scope="module")
def gguf_file(folder, tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("real") / "smollm2.gguf", folder)


def test_a_gguf_tokenizer_gives_the_originals_ids(folder, gguf_file):
    original = load_folder_tokenizer(folder)
    rebuilt = load_gguf_tokenizer("", open_checkpoint(str(gguf_file), print).gguf_metadata)
    text = (
        "It's 12345.6  o'clock\n\n\tif x:\r\n    naïve 日本語 ٣٤ 👩‍🚀<|im_end|>  <|im_start|>a   "
    )
    assert rebuilt.encode(text, True) == original.encode(text, True)
    assert rebuilt.pieces == original.pieces


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_speculation_is_exact(gguf_file, temperature):
    params = SamplingParams(max_tokens=48, temperature=temperature, seed=7, logprobs=2)
    prompts = [messages[0]["content"] for messages in CONVERSATIONS[2:5]]
    with LLM(MODEL, quantization="q4_0", threads=1, speculation="off") as llm:
        plain = [llm.generate(prompt, params) for prompt in prompts]
    with LLM(MODEL, quantization="q4_0", draft=gguf_file, threads=2, controls=FREE_ROWS) as llm:
        fast = llm.generate(prompts, params)
    assert list(map(essence, fast)) == list(map(essence, plain))
    assert sum(reply.stats.accepted_tokens for reply in fast) > 0


def test_the_openai_package_streams_a_chat(gguf_file):
    messages = [{"role": "user", "content": "Name the capital of France in one sentence."}]
    with server_process(gguf_file, "--draft", MODEL, "--speculation", "fixed") as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        stream = client.chat.completions.create(
            model="any", messages=messages, temperature=0, max_tokens=200, stream=True
        )
        chunks = list(stream)
    assert "Paris" in "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert chunks[-1].timings["draft_n_accepted"] > 0
