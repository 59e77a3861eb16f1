"""Real coding agents finish a task. A tiny model cannot plan, so a script steers its logits.

All above the logits is real: the published template, the grammar, the parsers and the HTTP APIs.
"""

import asyncio
import base64
import json
import os
import subprocess
from itertools import pairwise

import pytest

from outrider.server.http import responder
from tests.agents.setups import SETUPS
from tests.support.checkpoints import train_tokenizer, write_folder
from tests.support.published_templates import source_of
from tests.support.running import listening, serving
from tests.support.speech import make_say

pytestmark = pytest.mark.agents

TASK, CONTEXT = "Lower the river in note.txt.", 120_000
OLD, NEW = "the river is high", 'the river is "low"'
PATCH = f"*** Begin Patch\n*** Update File: note.txt\n@@\n-{OLD}\n+{NEW}\n*** End Patch"
PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADU"
    "lEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="
)
TEMPLATES = {"Qwen XML": "qwen3_5_think", "GLM": "glm4_7", "Hermes": "qwen3"}


def reply(form, number, name=None, **arguments):
    """Write a step of the script as a model of this family would."""
    thought, text = f"Thought {number}.", f"Step {number}."
    texts = {key: v if isinstance(v, str) else json.dumps(v) for key, v in arguments.items()}
    if form == "GLM":
        pairs = "".join(
            f"<arg_key>{k}</arg_key><arg_value>{v}</arg_value>" for k, v in texts.items()
        )
        return f"{thought}</think>{text}" + f"<tool_call>{name}{pairs}</tool_call>" * bool(name)
    if form == "Hermes":
        call = f"\n<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
        return f"<think>\n{thought}\n</think>\n\n{text}" + call * bool(name)
    pairs = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in texts.items())
    call = f"\n\n<tool_call>\n<function={name}>\n{pairs}</function>\n</tool_call>"
    return f"{thought}\n</think>\n\n{text}" + call * bool(name)


class Rig:
    """A server that follows a script, and a project for an agent to work on."""

    def __init__(self, service, url, home, monkeypatch):
        self.service, self.url, self.home, self._monkeypatch = service, url, home, monkeypatch
        self.project = home / "project"
        subprocess.run(["git", "init", "--quiet", self.project], check=True)
        (self.project / "note.txt").write_text(f"{OLD}\n")
        (self.project / "pixel.png").write_bytes(base64.b64decode(PIXEL))
        # Without this, aider would ask the web about the model.
        metadata = {"openai/local": {"max_input_tokens": CONTEXT, "litellm_provider": "openai"}}
        (home / "metadata.json").write_text(json.dumps(metadata))

    def run(self, agent, replies, changes=(), succeeds=True):
        """Return the agent's output, and the prompt and the stats of each turn of the task."""
        turns, service, run = [], self.service, self.service.run

        def next_reply(prompt):
            step = sum(f"Step {number}." in prompt for number in range(len(replies)))
            is_the_task = TASK in prompt and (agent == "aider" or "<tools>" in prompt)
            return replies[min(step, len(replies) - 1)] if is_the_task else "</think>A title"

        async def recorded(requests):
            prompt = service.model.tokenizer.decode(requests[0].prompt)
            async for outputs in run(requests):
                if outputs[-1].ending and next_reply(prompt) in replies:
                    turns.append((prompt, outputs[-1].ending.stats))
                yield outputs

        make_say(self._monkeypatch, service.model.tokenizer.pieces, next_reply)
        self._monkeypatch.setattr(service, "run", recorded)
        setup = SETUPS[agent]
        script = f"{setup['lines'].rstrip()} {setup['task']}"
        for old, new in [("http://127.0.0.1:8000", self.url), ("65536", str(CONTEXT)), *changes]:
            script = script.replace(old, new)
        path = f"{os.environ['AGENTS']}:{os.environ['PATH']}"
        variables = {
            "HOME": str(self.home),
            "PATH": path,
            "TASK": TASK,
            **setup.get("variables", {}),
        }
        result = subprocess.run(
            ["bash", "--norc", "-c", script],
            cwd=self.project,
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=200,
        )
        assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
        return result.stdout + result.stderr, turns

    def finish(self, agent, form, calls, changes=()):
        """Have the agent make the calls, check its edit and the cache, and return its prompt."""
        steps = [*calls, (None, {})]
        replies = [reply(form, n, name, **given) for n, (name, given) in enumerate(steps)]
        output, turns = self.run(agent, replies, changes)
        assert (self.project / "note.txt").read_text() == f"{NEW}\n", turns[-1][0][-2000:]
        assert f"Step {len(calls)}." in output
        assert len(turns) == len(steps)
        print(agent, form, [f"{stats.cached_tokens}/{stats.prompt_tokens}" for _, stats in turns])
        for (_, before), (_, after) in pairwise(turns):
            assert after.cached_tokens >= before.prompt_tokens - 2  # which may open the reasoning
        return turns[-1][0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    shape = {
        "vocab_size": 320,
        "hidden_size": 64,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    }
    folder = write_folder(
        tmp_path_factory.mktemp("model"), max_position_embeddings=CONTEXT, **shape
    )
    tokenizer = train_tokenizer()
    tokenizer.add_special_tokens(
        ["[gMASK]", "<|user|>", "<|assistant|>", "<|system|>", "<|observation|>"]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def form():
    return "Qwen XML"


@pytest.fixture
def context():
    return CONTEXT


@pytest.fixture
def rig(folder, form, context, tmp_path, monkeypatch):
    settings = {"chat_template": source_of(TEMPLATES[form]), "max_model_len": context}
    with serving(folder, **settings) as service, listening(service) as server:
        yield Rig(service, server.url, tmp_path, monkeypatch)


@pytest.mark.parametrize("form", ["Qwen XML", "GLM"])
def test_codex_edits_through_its_shell_and_calls_into_a_namespace(rig, form):
    calls = [
        ("exec_command", {"cmd": "cat note.txt"}),
        ("view_image", {"path": "pixel.png"}),
        ("goals.get_goal", {}),
        ("exec_command", {"cmd": f"apply_patch <<'END'\n{PATCH}\nEND"}),
    ]
    prompt = rig.finish("codex", form, calls)
    assert all(text in prompt for text in (f"{OLD}\n", "You cannot see", '"goal":', "Thought 0."))


@pytest.mark.parametrize("form", TEMPLATES)
def test_codex_edits_with_its_freeform_tool_and_finds_more_tools(rig, form):
    """It offers these only to a model whose name it knows."""
    calls = [
        ("tool_search", {"query": "get the current goal"}),
        ("goals.get_goal", {}),
        ("apply_patch", {"input": PATCH}),
    ]
    prompt = rig.finish("codex", form, calls, [("--model local", "--model gpt-5.5")])
    assert all(text in prompt for text in ("You can now call", '"goal":', "Success"))


def test_codex_waits_through_a_silence_longer_than_its_patience(rig, form, monkeypatch):
    run = rig.service.run

    async def late(requests):
        await asyncio.sleep(4)
        async for outputs in run(requests):
            yield outputs

    monkeypatch.setattr(rig.service, "run", late)
    monkeypatch.setattr(responder, "KEEP_ALIVE_SECONDS", 0.5)
    impatient = 'name="Outrider", stream_idle_timeout_ms=2000, stream_max_retries=0'
    output, _ = rig.run("codex", [reply(form, 0)], [('name="Outrider"', impatient)])
    assert "Step 0." in output


@pytest.mark.parametrize("context", [2000])
@pytest.mark.parametrize(
    ("agent", "words"), [("codex", "ran out of room"), ("claude-code", "Prompt is too long")]
)
def test_an_agent_recognises_an_overflow(rig, agent, words):
    assert words in rig.run(agent, ["unused"], succeeds=False)[0]


@pytest.mark.parametrize("form", ["Qwen XML", "GLM"])
def test_claude_code(rig, form):
    note = str(rig.project / "note.txt")
    calls = [
        ("Read", {"file_path": note}),
        ("Read", {"file_path": str(rig.project / "pixel.png")}),
        ("ToolSearch", {"query": "select:NotebookEdit"}),
        ("Edit", {"file_path": note, "old_string": OLD, "new_string": NEW}),
    ]
    prompt = rig.finish("claude-code", form, calls)
    assert all(text in prompt for text in ("You cannot see", "notebook_path", "Thought 0."))
    assert "billing" not in prompt


def test_opencode(rig, form):
    note = str(rig.project / "note.txt")
    calls = [
        ("read", {"filePath": note}),
        ("edit", {"filePath": note, "oldString": OLD, "newString": NEW}),
    ]
    assert "Thought 0." in rig.finish("opencode", form, calls)


def test_continue(rig, form):
    note = str(rig.project / "note.txt")
    calls = [
        ("Read", {"filepath": note}),
        ("Edit", {"file_path": note, "old_string": OLD, "new_string": NEW}),
    ]
    rig.finish("continue", form, calls)


def test_aider(rig, form):
    edit = f"\nnote.txt\n```\n<<<<<<< SEARCH\n{OLD}\n=======\n{NEW}\n>>>>>>> REPLACE\n```"
    output, turns = rig.run("aider", [reply(form, 0) + edit, reply(form, 1)])
    assert (rig.project / "note.txt").read_text() == f"{NEW}\n"
    assert "Step 1." in output
    [(first, _), (second, stats)] = turns
    print("aider", form, f"{stats.cached_tokens}/{stats.prompt_tokens}")
    # aider moves the earlier turn ahead of the file, so only its instructions stay the same.
    instructions = first.partition("<|im_end|>")[0]
    assert "SEARCH/REPLACE" in instructions
    assert second.startswith(instructions)
    assert stats.cached_tokens >= len(rig.service.model.tokenizer.encode(instructions, False))
