"""What --help says of each command. The flags describe themselves."""

import argparse
from collections.abc import Mapping
from typing import Any, NamedTuple

CHAT_KEYS = "Ctrl-C stops a reply, /clear starts over, and Ctrl-D exits."
_SMALL, _LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_OUTPUT = (
    "On a terminal, accepted draft tokens are highlighted, unless NO_COLOR is set.\n"
    "Only the model's answer goes to standard output."
)
_LIKE_SERVE = "It accepts every flag of `outrider serve`, so give it those that you serve with."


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
        "Start an OpenAI-compatible server, with continuous batching.",
        {
            "With n-gram lookup, and no draft model": f"outrider serve {_SMALL}",
            "Add a draft model": f"outrider serve {_LARGER} --draft auto",
            "For other machines": "outrider serve model.gguf --host 0.0.0.0 --api-key change-me",
            "Only check the settings": "outrider serve model.gguf -c 8192 --dry-run",
        },
        "It also has Anthropic's and llama.cpp's routes, and a web UI at /.\n"
        "Many flags and variables of vLLM and llama.cpp are accepted too.",
    ),
    "chat": Help(
        "MODEL [options]",
        "Chat with a model in the terminal.",
        {
            "Watch a small model draft for a larger one": f"outrider chat {_LARGER} --draft auto",
            "A system prompt": 'outrider chat model.gguf --system "Be brief." --temperature 0.7',
            "One answer, into a file": f'echo "Name a river." | outrider chat {_SMALL} > river.txt',
        },
        f"{_OUTPUT}\n{CHAT_KEYS}",
    ),
    "generate": Help(
        "MODEL PROMPT [options]",
        "Continue one prompt, without a chat template.",
        {
            "Continue some text": f'outrider generate {_SMALL} "def fibonacci(n):"',
            "Continue a file": "cat story.txt | outrider generate model.gguf - --max-tokens 500",
            "Without speculation": "outrider generate model.gguf Once --speculation off",
        },
        _OUTPUT,
    ),
}
_PLANNING = {
    "inspect": Help(
        "MODEL [options]",
        "Check that a model is supported and fits, without its weights.",
        {
            "Before downloading it": f"outrider inspect {_LARGER}",
            "Check a draft model against it": f"outrider inspect {_LARGER} --draft {_SMALL}",
        },
        _LIKE_SERVE,
    ),
    "bench": Help(
        "MODEL [options]",
        "Measure tokens/s with and without speculation on this machine.",
        {
            "On the built-in prompts": f"outrider bench {_LARGER} --draft auto",
            "Throughput on your own prompts": "outrider bench model.gguf --prompts my.jsonl "
            "--concurrency 4",
            "Compare with another server": "outrider bench model.gguf --against http://localhost:8080",
        },
    ),
}
_KEEPING = {
    "prepare": Help(
        "MODEL [options]",
        "Download, compile and repack ahead of time, for a fast start.",
        {
            "With its draft model": f"outrider prepare {_LARGER} --draft auto",
            "For machines with another CPU": "outrider prepare model.gguf --instruction-set avx2",
        },
        _LIKE_SERVE,
    ),
    "cache": Help(
        "ACTION [options]",
        "List or delete the repacked weights and kernels kept on disk.",
        {
            "See what is cached": "outrider cache list",
            "Free what is unused": "outrider cache prune",
        },
    ),
}
_GROUPS = {"run a model": _RUNNING, "choose and measure": _PLANNING, "manage files": _KEEPING}
COMMANDS = _RUNNING | _PLANNING | _KEEPING

CACHE_ACTIONS = {
    "list": Help(
        "[options]", "List the cached files and their sizes.", {"All of it": "outrider cache list"}
    ),
    "prune": Help(
        "[MODEL | --unused-for DAYS | --all]",
        "Delete files that are long unused, or whose model is gone.",
        {
            "Files unused for a week": "outrider cache prune --unused-for 7",
            "One model's repacked weights": f"outrider cache prune {_SMALL}",
        },
    ),
}

OVERVIEW = Help(
    "COMMAND [options]",
    "An LLM server with speculative decoding: the same output, sooner.",
    {
        "Serve a model. Speculation is on by default": f"outrider serve {_SMALL}",
        "Watch a small model draft for a larger one": f"outrider chat {_LARGER} --draft auto",
        "A command's own flags and examples": "outrider serve --help",
    },
    "\n\n".join(
        "\n".join([f"{title}:", *(f"  {name:<10}{each.summary}" for name, each in group.items())])
        for title, group in _GROUPS.items()
    ),
)
