"""Small templates in Gemma 4's and Harmony's formats, and what a model says in them."""

from dataclasses import dataclass

import tokenizers

from outrider.text.control_tokens import GEMMA_TOKENS, HARMONY_TOKENS
from tests.support.checkpoints import edit_json, write_folder

_GEMMA = (
    "{% macro show(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k in v %}{{ ',' if not loop.first }}{{ k }}:{{ show(v[k]) }}{% endfor %}}"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    "{{ '<|think|>' if enable_thinking }}"
    "{% for t in tools or [] %}<|tool>{{ t.function | tojson }}<tool|>{% endfor %}"
    "{% for m in messages %}{% if m.role == 'tool' %}"
    "<|tool_response>{{ m.content }}<tool_response|>{% else %}<|turn>{{ m.role }}:"
    "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}<channel|>{% endif %}"
    "{% for c in m.tool_calls or [] %}"
    "<|tool_call>call:{{ c.function.name }}{{ show(c.function.arguments) }}<tool_call|>{% endfor %}"
    "{{ m.content }}{{ '<turn|>' if not m.tool_calls }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|turn>assistant:"
    "{{ '<|channel>thought\n<channel|>' if enable_thinking is false }}"
    "{% elif add_generation_prompt and enable_thinking %}{{ '<|channel>thought\n' }}{% endif %}"
)
_HARMONY = (
    "<|start|>system<|message|>Effort {{ reasoning_effort }}{{ tools | tojson if tools }}<|end|>"
    "{% for m in messages %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
    "{% endif %}<|start|>{{ m.role }}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}"
    "<|channel|>commentary<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% else %}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)
ARGUMENTS = '{"river": "low", "herd": [7]}'


@dataclass(frozen=True)
class Chat:
    """`thought`, `preamble` and `answer` have a place for their text."""

    template: str
    marks: tuple[str, ...]
    thought: str
    preamble: str
    answer: str
    call: str

    @property
    def tokens(self):
        return {mark: 300 + index for index, mark in enumerate(self.marks)}

    def write(self, folder):
        write_folder(folder, max_position_embeddings=2048)
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        # Gemma's GGUF files do not call theirs special.
        add = tokenizer.add_tokens if self.marks == GEMMA_TOKENS else tokenizer.add_special_tokens
        add(list(self.marks))
        tokenizer.save(str(folder / "tokenizer.json"))
        edit_json(folder / "tokenizer_config.json", chat_template=self.template)
        return folder


CHATS = {
    "Gemma 4": Chat(
        template=_GEMMA,
        marks=GEMMA_TOKENS,
        thought="<|channel>thought\n%s<channel|>",
        preamble="%s",
        answer="%s<turn|>",
        call='<|tool_call>call:cross{river:<|"|>low<|"|>,herd:[7]}<tool_call|><|tool_response>',
    ),
    "Harmony": Chat(
        template=_HARMONY,
        marks=HARMONY_TOKENS,
        thought="<|channel|>analysis<|message|>%s<|end|><|start|>assistant",
        preamble="<|channel|>commentary<|message|>%s<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>%s<|return|>",
        call=f"<|channel|>commentary to=functions.cross <|constrain|>json<|message|>{ARGUMENTS}"
        "<|call|>",
    ),
}
