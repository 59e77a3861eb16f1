"""What --help says of each command. The flags describe themselves."""

import argparse
from collections.abc import Mapping
from typing import Any, NamedTuple

CHAT_KEYS = "Ctrl-C stops a reply, /clear starts over, and Ctrl-D leaves."
_SMALL, _LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_ORIGINS = (
    "On a terminal, a token's style says who drafted it, unless NO_COLOR is set.\n"
    "Standard output holds only what the model answers."
)
_PEERS = "The flags and variables of vLLM and llama.cpp are understood too."
_LIKE_SERVE = "It takes every flag of `outrider serve`, so it can be given the same ones."


class Help(NamedTuple):
    """`examples` are command lines, each by what it does."""

    operands: str
    summary: str
    examples: Mapping[str, str]
    remarks: str = ""

    def for_argparse(self, command: str) -> dict[str, Any]:
        examples = (f"  # {what}\n  {line}" for what, line in self.examples.items())
        return {
            "prog": command,
            "usage": f"{command} {self.operands}",
            "description": f"{self.summary}\n\n{self.remarks}".strip(),
            "epilog": "examples:\n" + "\n\n".join(examples),
            "formatter_class": argparse.RawDescriptionHelpFormatter,
        }


_RUNNING = {
    "serve": Help(
        "MODEL [options]",
        "Serve a model through the OpenAI API and others, and a page at /.",
        {
            "Drafts are copied from earlier text, with nothing to set": f"outrider serve {_SMALL}",
            "A small model drafts too": f"outrider serve {_LARGER} --draft auto",
            "For other machines": "outrider serve model.gguf --host 0.0.0.0 --api-key change-me",
            "Check settings, and start nothing": "outrider serve model.gguf -c 8192 --dry-run",
        },
        _PEERS,
    ),
    "chat": Help(
        "MODEL [options]",
        "Talk to a model in the terminal.",
        {
            "Watch a small model draft for a larger one": f"outrider chat {_LARGER} --draft auto",
            "Set the tone": 'outrider chat model.gguf --system "Be brief." --temperature 0.7',
            "One answer, into a file": f'echo "Name a river." | outrider chat {_SMALL} > river.txt',
        },
        f"{_ORIGINS}\n{CHAT_KEYS}",
    ),
    "generate": Help(
        "MODEL PROMPT [options]",
        "Continue one prompt, without a chat template.",
        {
            "Continue some text": f'outrider generate {_SMALL} "def fibonacci(n):"',
            "Continue a file": "cat story.txt | outrider generate model.gguf - --max-tokens 500",
            "The same text, decoded plainly": "outrider generate model.gguf Once --speculation off",
        },
        _ORIGINS,
    ),
}
_PLANNING = {
    "inspect": Help(
        "MODEL [options]",
        "Say what a model is and whether it runs here, from its headers.",
        {
            "Before downloading it": f"outrider inspect {_LARGER}",
            "Whether a draft suits it": f"outrider inspect {_LARGER} --draft {_SMALL}",
        },
        _LIKE_SERVE,
    ),
    "bench": Help(
        "MODEL [options]",
        "Measure what speculation gains on this machine.",
        {
            "On the built-in prompts": f"outrider bench {_LARGER} --draft auto",
            "On your own, under load": "outrider bench model.gguf --prompts my.jsonl "
            "--concurrency 4",
            "Beside another server": "outrider bench model.gguf --against http://localhost:8080",
        },
    ),
}
_KEEPING = {
    "prepare": Help(
        "MODEL [options]",
        "Download, compile and pack, for a quick and offline start.",
        {
            "With its draft": f"outrider prepare {_LARGER} --draft auto",
            "For other processors than this one": "outrider prepare model.gguf "
            "--instruction-set avx2",
        },
        _LIKE_SERVE,
    ),
    "cache": Help(
        "ACTION [options]",
        "Show or free the disk that packed weights and kernels take.",
        {"What is kept": "outrider cache list", "Free what is unused": "outrider cache prune"},
    ),
}
_GROUPS = {"run a model": _RUNNING, "choose and measure": _PLANNING, "manage files": _KEEPING}
COMMANDS = _RUNNING | _PLANNING | _KEEPING

CACHE_ACTIONS = {
    "list": Help(
        "[options]", "Show what is kept, and its size.", {"All of it": "outrider cache list"}
    ),
    "prune": Help(
        "[MODEL | --unused-for DAYS | --all]",
        "Delete what has long been unused, or belongs to a model that is gone.",
        {
            "What the last week has not used": "outrider cache prune --unused-for 7",
            "One model's packed weights": f"outrider cache prune {_SMALL}",
        },
    ),
}

OVERVIEW = Help(
    "COMMAND [options]",
    "Speculative decoding: the same output as plain decoding, sooner.",
    {
        "Serve a model. Speculation is on, with nothing to set": f"outrider serve {_SMALL}",
        "Watch a small model draft for a larger one": f"outrider chat {_LARGER} --draft auto",
        "A command's own flags and examples": "outrider serve --help",
    },
    "\n\n".join(
        "\n".join([f"{title}:", *(f"  {name:<10}{each.summary}" for name, each in group.items())])
        for title, group in _GROUPS.items()
    ),
)
