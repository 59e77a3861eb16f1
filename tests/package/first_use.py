"""A user's first minutes, which between them reach every dependency.

installs.py runs this in an environment that holds the product alone, and so without pytest.
"""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path
from urllib.parse import urljoin

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from tokenizers.pre_tokenizers import ByteLevel

import outrider

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The planner is told that rows are free, so that a busy machine cannot talk it out of drafting.
CONFIG = 'host: 127.0.0.1\nport: 0\nmax-model-len: 512\nstep-costs: "1:1000,256:1001"\n'
NEEDS_AN_EXTRA = ("outrider.backends.torch", "outrider.cluster", "outrider.training")
PACKAGE = Path(outrider.__file__).parent
LIMIT_SECONDS = 900


def it_is_installed_without_torch_or_a_compiler():
    assert PACKAGE.is_relative_to(sys.prefix), PACKAGE
    assert not importlib.util.find_spec("torch")
    assert not any(map(shutil.which, ("cc", "gcc", "clang", "as", "ld")))


def every_module_imports():
    for file in sorted(PACKAGE.rglob("*.py")):
        name = ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts)
        if not (name.startswith(NEEDS_AN_EXTRA) or name.endswith("__main__")):
            importlib.import_module(name.removesuffix(".__init__"))


def it_has_a_version_and_help():
    assert importlib.metadata.version("outrider") in on_a_terminal("--version")
    assert "--draft" in on_a_terminal("serve", "--help")


def a_gguf_file_says_the_same_in_python_and_on_a_terminal():
    file = write_gguf("tiny.gguf")
    shown = on_a_terminal("generate", file, "abcabc", "--max-tokens", "24")
    with outrider.LLM(file, speculation="off") as llm:
        text = llm.generate("abcabc", outrider.SamplingParams(max_tokens=24, temperature=0)).text
    assert len(text) == 24, text
    assert text in shown, (text, shown)


def a_chat_has_accepted_drafts_and_the_plain_text(url):
    asked = "Repeat this: the herd follows the rider over the river when the water is low."
    fast, plain = (json.loads(chat(url, asked, speculation=mode)) for mode in ("auto", "off"))
    assert fast["timings"]["draft_n_accepted"] > 0, fast
    assert "river" in fast["choices"][0]["message"]["content"], fast
    assert fast["choices"] == plain["choices"], (fast, plain)


def a_stream_follows_a_schema(url):
    city = {"enum": ["Paris"]}
    schema = {"properties": {"city": city}, "required": ["city"], "additionalProperties": False}
    shape = {"name": "answer", "schema": schema | {"type": "object"}}
    response_format = {"type": "json_schema", "json_schema": shape}
    events = chat(url, "Name a city.", stream=True, response_format=response_format)
    chunks = map(json.loads, re.findall(r"^data: (\{.*)", events, re.MULTILINE))
    deltas = (choice["delta"] for chunk in chunks for choice in chunk["choices"])
    assert json.loads("".join(delta.get("content") or "" for delta in deltas)) == {"city": "Paris"}


def a_bad_request_is_explained(url):
    try:
        answer = chat(url, "Hello", temperature="warm")
    except urllib.error.HTTPError as error:
        answer = error.code, json.load(error)["error"]["param"]
    assert answer == (400, "temperature"), answer


def the_server_describes_itself(url):
    assert "/v1/chat/completions" in json.loads(fetch(f"{url}/openapi.json"))["paths"]
    metrics = fetch(f"{url}/metrics")
    assert re.search(r"^vllm:spec_decode_num_accepted_tokens_total\S* [1-9]", metrics, re.MULTILINE)
    assert "process_resident_memory_bytes" in metrics


def the_page_comes_with_all_that_it_links_to(url):
    assert "<title>Outrider</title>" in fetch(f"{url}/")
    waiting, seen = {f"{url}/"}, set()
    while waiting:
        seen.add(address := waiting.pop())
        links = re.findall(r'(?:href=|src=|from |import )"([\w./-]+\.\w+)"', fetch(address))
        waiting |= {urljoin(address, link) for link in links} - seen
    assert len(seen) == len(list((PACKAGE / "server/page/static").iterdir())), seen


def on_a_terminal(*arguments):
    """Run a command on a terminal, and return what it shows without escape codes."""
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    variables = os.environ | {"TERM": "xterm-256color"}
    with subprocess.Popen(["outrider", *arguments], env=variables, **streams) as process:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # how Linux says that the other end has closed
            while more := os.read(ours, 65536):
                shown += more
    os.close(ours)
    assert process.returncode == 0, shown.decode()
    return re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", shown.decode())


def write_gguf(path):
    """Write a random model in several weight types, which can only say small letters."""
    tokens, size, random = sorted(ByteLevel.alphabet()), 64, np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_context_length(64)
    writer.add_embedding_length(size)
    writer.add_feed_forward_length(size)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_eos_token_id(0)
    for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(size, np.float32))
    letters = np.array([["a" <= token <= "z"] for token in tokens])
    kinds = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), Type.Q4_0)
    kinds |= {"ffn_gate": Type.MXFP4, "ffn_up": Type.Q4_1, "ffn_down": Type.Q5_0}
    for name, kind, values in (
        ("token_embd", Type.Q8_0, random.normal(size=(len(tokens), size))),
        ("output", Type.Q8_0, random.normal(size=(len(tokens), size)) * letters),
        *(
            (f"blk.0.{name}", kind, random.normal(size=(size, size)))
            for name, kind in kinds.items()
        ),
    ):
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@contextlib.contextmanager
def server():
    Path("outrider.yaml").write_text(CONFIG)
    command = ["outrider", "serve", MODEL, "--config", "outrider.yaml"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while not (url := re.search(r"Serving +(http://[\d.:]+)", said)):
                line = process.stderr.readline()
                assert line, f"the server ended early:\n{said}"
                said += line
            yield url[1]
        finally:
            process.terminate()


def fetch(url, body=None):
    data = body and json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"content-type": "application/json"})
    without_a_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_a_proxy.open(request) as response:
        return response.read().decode()


def chat(url, text, **fields):
    body = {"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 32}
    return fetch(f"{url}/v1/chat/completions", body | fields)


def check(*steps, **arguments):
    for step in steps:
        step(**arguments)
        print(f"  ok: {step.__name__.replace('_', ' ')}", flush=True)


def main():
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"Not done after {LIMIT_SECONDS} s"))
    signal.alarm(LIMIT_SECONDS)
    check(it_is_installed_without_torch_or_a_compiler, every_module_imports)
    check(it_has_a_version_and_help, a_gguf_file_says_the_same_in_python_and_on_a_terminal)
    with server() as url:
        check(
            a_chat_has_accepted_drafts_and_the_plain_text,
            a_stream_follows_a_schema,
            a_bad_request_is_explained,
            the_server_describes_itself,
            the_page_comes_with_all_that_it_links_to,
            url=url,
        )


if __name__ == "__main__":
    main()
