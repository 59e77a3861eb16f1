"""Holds what --help says of each command. The flags describe themselves."""

from typing import NamedTuple

CHAT_KEYS = "Ctrl-C stops a reply, /clear starts over, /help lists more, and Ctrl-D exits."
_SMALL, _LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_OUTPUT = (
    "On a terminal, accepted draft tokens are highlighted, unless NO_COLOR is set.\n"
    "Only the model's answer goes to standard output."
)
# These take the same flags, so a deployment is checked and prepared with those that it serves with.
LIKE_SERVE = ("serve", "inspect", "prepare", "pull")
WITHOUT_SETTINGS = ("list", "rm", "cache")
_MODELS = "MODEL... [options]"
_LIKE_SERVE = "It accepts every flag of `outrider serve`, so give it those that you serve with."


class CommandHelp(NamedTuple):
    summary: str
    examples: list[str]
    remarks: str = ""
    operands: str = "MODEL [options]"


OVERVIEW = CommandHelp(
    "An LLM server with speculative decoding: the same output, sooner.",
    [f"outrider serve {_SMALL}", f"outrider chat {_LARGER} --draft auto", "outrider serve --help"],
    operands="COMMAND [options]",
)
COMMANDS = {
    "serve": CommandHelp(
        "Start an OpenAI-compatible server, with continuous batching.",
        [
            f"outrider serve {_SMALL}  # drafts by n-gram lookup",
            f"outrider serve {_LARGER} --draft auto",
            "outrider serve model.gguf --host 0.0.0.0 --api-key change-me",
            "outrider serve model.gguf -c 8192 --dry-run  # only checks the settings",
            f"outrider serve {_SMALL} model.gguf  # a request's model chooses",
            "outrider serve  # every model that is on disk, Ollama's too",
        ],
        "It also has Anthropic's, Ollama's and llama.cpp's routes, and a web UI at /.\n"
        "Many flags and variables of vLLM and llama.cpp are accepted too.",
        "[MODEL...] [options]",
    ),
    "chat": CommandHelp(
        "Chat with a model in the terminal.",
        [
            f"outrider chat {_LARGER} --draft auto",
            'outrider chat model.gguf --system "Be brief." --temperature 0.7',
            'outrider chat model.gguf "Name a river." > river.txt',
            'cat notes.txt | outrider chat model.gguf "Summarize this."',
        ],
        f"{_OUTPUT}\n{CHAT_KEYS}",
        "MODEL [QUESTION] [options]",
    ),
    "generate": CommandHelp(
        "Continue one prompt, without a chat template.",
        [
            f'outrider generate {_SMALL} "def fibonacci(n):"',
            "cat story.txt | outrider generate model.gguf - --max-tokens 500",
            "outrider generate model.gguf Once --speculation off  # the same text",
        ],
        _OUTPUT,
        "MODEL PROMPT [options]",
    ),
    "inspect": CommandHelp(
        "Check that a model is supported and fits, before downloading.",
        [f"outrider inspect {_LARGER}", f"outrider inspect model.gguf --draft {_SMALL}"],
        _LIKE_SERVE,
        _MODELS,
    ),
    "bench": CommandHelp(
        "Measure tokens/s with and without speculation on this machine.",
        [
            f"outrider bench {_LARGER} --draft auto",
            "outrider bench model.gguf --prompts my.jsonl --concurrency 4  # throughput",
            "outrider bench model.gguf --against http://localhost:8080",
        ],
    ),
    "train": CommandHelp(
        "Have a model teach itself a draft head, with no data set and no GPU.",
        [
            "outrider train model.gguf  # from then on, serving it uses the head",
            "outrider train model.gguf --minutes 120 --prompts my.jsonl --out my-head",
        ],
        "The model invents questions and answers them, and the head learns from its hidden\n"
        "states. Ctrl-C stops, and running it again goes on from there.",
    ),
    "prepare": CommandHelp(
        "Download, compile and repack ahead of time, for a fast start.",
        [
            f"outrider prepare {_LARGER} --draft auto",
            "outrider prepare model.gguf --instruction-set avx2  # for another CPU",
        ],
        _LIKE_SERVE,
        _MODELS,
    ),
    "pull": CommandHelp(
        "Download models from Hugging Face, each with its draft.",
        [f"outrider pull {_LARGER}", "outrider pull owner/name-GGUF:Q4_K_M --draft none"],
        _LIKE_SERVE,
        _MODELS,
    ),
    "list": CommandHelp(
        "List the models on disk, with their downloads and packed copies.",
        ["outrider list"],
        operands="[options]",
    ),
    "rm": CommandHelp(
        "Delete models' downloads and packed copies.",
        [f"outrider rm {_LARGER}", "outrider rm owner/name-GGUF:Q4_K_M --yes"],
        "It says what it will delete, and asks. Of your own files and of Ollama's models, it\n"
        "deletes only the packed copy. Trained heads stay.",
        _MODELS,
    ),
    "cache": CommandHelp(
        "List or delete the repacked weights and kernels kept on disk.",
        ["outrider cache list", "outrider cache prune"],
        operands="ACTION [options]",
    ),
}
CACHE_ACTIONS = {
    "list": CommandHelp("List the cached files.", ["outrider cache list"], operands="[options]"),
    "prune": CommandHelp(
        "Delete files that are long unused, or whose model is gone.",
        ["outrider cache prune --unused-for 7", f"outrider cache prune {_SMALL}"],
        operands="[MODEL | --unused-for DAYS | --all]",
    ),
}
