"""Chat templates by the names that llama.cpp gives them, for models that bring none."""

import json
import os
import re
from typing import NamedTuple

from outrider.api.errors import ConfigError


class NamedTemplate(NamedTuple):
    """Gives the form of each role's message, in which `%s` stands for its text.

    Attributes:
        reply: The generation prompt.
        stop: What the model writes to end its turn, if that need not be its end-of-text token.
        system: If None, the system's text is put into the user's message.
        trims: Whether white space around a message is dropped.
    """

    user: str
    assistant: str
    reply: str
    system: str | None = None
    stop: str = ""
    trims: bool = False

    @property
    def source(self) -> str:
        forms = {"system": self.system, "user": self.user, "assistant": self.assistant}
        around = {role: form.split("%s") for role, form in forms.items() if form}
        return (
            f"{{% set around = {json.dumps(around, ensure_ascii=False)} %}}"
            "{% for message in messages if message.role in around %}"
            f"{{{{ (message.content{' | trim' * self.trims}).join(around[message.role]) }}}}"
            "{% endfor %}"
            f"{{{{ {json.dumps(self.reply, ensure_ascii=False)} if add_generation_prompt }}}}"
        )


def _alike(opening: str, stop: str, after: str = "", trims: bool = False) -> NamedTemplate:
    """Describe a format whose messages differ only in the role that `opening` names."""
    system, user, assistant = (opening % role for role in ("system", "user", "assistant"))
    ending = f"%s{stop}{after}"
    return NamedTemplate(user + ending, assistant + ending, assistant, system + ending, stop, trims)


def _turn(role: str) -> str:
    return f"<|START_OF_TURN_TOKEN|><|{role}_TOKEN|>"


_END_OF_TURN = "<|END_OF_TURN_TOKEN|>"
NAMED_TEMPLATES = {
    "chatml": _alike("<|im_start|>%s\n", "<|im_end|>", "\n"),
    "llama3": _alike("<|start_header_id|>%s<|end_header_id|>\n\n", "<|eot_id|>", trims=True),
    "llama4": _alike("<|header_start|>%s<|header_end|>\n\n", "<|eot|>", trims=True),
    "phi3": _alike("<|%s|>\n", "<|end|>", "\n"),
    "phi4": _alike("<|im_start|>%s<|im_sep|>", "<|im_end|>"),
    "zephyr": _alike("<|%s|>\n", "<|endoftext|>", "\n"),
    "falcon3": _alike("<|%s|>\n", "", "\n"),
    "granite": _alike("<|start_of_role|>%s<|end_of_role|>", "<|end_of_text|>", "\n"),
    "gemma": NamedTemplate(
        "<start_of_turn>user\n%s<end_of_turn>\n",
        "<start_of_turn>model\n%s<end_of_turn>\n",
        "<start_of_turn>model\n",
        stop="<end_of_turn>",
        trims=True,
    ),
    "llama2": NamedTemplate("[INST] %s [/INST]", "%s</s>", ""),
    "mistral-v1": NamedTemplate(" [INST] %s [/INST]", " %s</s>", ""),
    "mistral-v3": NamedTemplate("[INST] %s[/INST]", " %s</s>", "", trims=True),
    "mistral-v3-tekken": NamedTemplate("[INST]%s[/INST]", "%s</s>", ""),
    "mistral-v7": NamedTemplate(
        "[INST] %s[/INST]", " %s</s>", "", "[SYSTEM_PROMPT] %s[/SYSTEM_PROMPT]"
    ),
    "mistral-v7-tekken": NamedTemplate(
        "[INST]%s[/INST]", "%s</s>", "", "[SYSTEM_PROMPT]%s[/SYSTEM_PROMPT]"
    ),
    "vicuna": NamedTemplate("USER: %s\n", "ASSISTANT: %s</s>\n", "ASSISTANT:", "%s\n\n"),
    "vicuna-orca": NamedTemplate("USER: %s\n", "ASSISTANT: %s</s>\n", "ASSISTANT:", "SYSTEM: %s\n"),
    "openchat": NamedTemplate(
        "GPT4 Correct User: %s<|end_of_turn|>",
        "GPT4 Correct Assistant: %s<|end_of_turn|>",
        "GPT4 Correct Assistant:",
        "%s<|end_of_turn|>",
        "<|end_of_turn|>",
    ),
    "deepseek": NamedTemplate(
        "### Instruction:\n%s\n", "### Response:\n%s\n<|EOT|>\n", "### Response:\n", "%s", "<|EOT|>"
    ),
    "deepseek2": NamedTemplate(
        "User: %s\n\n", "Assistant: %s<｜end▁of▁sentence｜>", "Assistant:", "%s\n\n"
    ),
    "deepseek3": NamedTemplate(
        "<｜User｜>%s", "<｜Assistant｜>%s<｜end▁of▁sentence｜>", "<｜Assistant｜>", "%s\n\n"
    ),
    "command-r": NamedTemplate(
        f"{_turn('USER')}%s{_END_OF_TURN}",
        f"{_turn('CHATBOT')}%s{_END_OF_TURN}",
        _turn("CHATBOT"),
        f"{_turn('SYSTEM')}%s{_END_OF_TURN}",
        _END_OF_TURN,
        trims=True,
    ),
}


def refuse_unknown_name(given: str) -> None:
    """Refuse what looks like a template's name, if it is neither one of ours nor a file."""
    is_bare = re.fullmatch(r"[\w-]{1,40}(\.\d+)?", given)
    if is_bare and given not in NAMED_TEMPLATES and not os.path.exists(given):  # noqa: PTH110
        raise ConfigError(
            f"there is no file {given!r}, and no chat template of that name; leave --chat-template "
            "out to use the model's own, or give a Jinja file or one of "
            + ", ".join(NAMED_TEMPLATES)
        )
