"""Makes a random model want to say a certain text, and gives it templates that know tools."""

from functools import cache
from itertools import accumulate

import numpy as np

from outrider.backends.row_sampling import Bias
from outrider.sampling.sampler import Sampler
from tests.support.checkpoints import END_TOKEN

_TOOLS = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
_TURNS = (
    "{%% for m in messages %%}<|im_start|>{{ m.role }}\n"
    "{%% if m.reasoning_content %%}%s{%% endif %%}{{ m.content }}"
    "{%% for call in m.tool_calls or [] %%}{%% set f = call.function %%}%s{%% endfor %%}"
    "<|im_end|>\n{%% endfor %%}"
    "{%% if add_generation_prompt %%}<|im_start|>assistant\n%s{%% endif %%}"
)
_THOUGHT = "<think>{{ m.reasoning_content }}</think>"
TEMPLATES = {
    "Hermes": _TOOLS
    + _TURNS
    % (
        _THOUGHT,
        "<tool_call>\n{{ f | tojson }}\n</tool_call>",
        "{% if enable_thinking is false %}<think></think>{% endif %}",
    ),
    "Qwen XML": _TOOLS
    + _TURNS
    % (
        _THOUGHT,
        "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments | items %}"
        "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
        "<think>\n",
    ),
    "Llama 3": _TOOLS
    + _TURNS
    % (
        "",
        "{% if loop.length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}"
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
        "",
    ),
    "Granite": "{% if tools %}Call with <|tool_call|>.{% endif %}" + _TOOLS + _TURNS % ("", "", ""),
}
KIMI_TEMPLATE = _TOOLS + _TURNS % (
    "",
    "{{ '<|tool_calls_section_begin|>' if loop.first }}<|tool_call_begin|>{{ call.id }}"
    "<|tool_call_argument_begin|>{{ f.arguments | tojson }}<|tool_call_end|>"
    "{{ '<|tool_calls_section_end|>' if loop.last }}",
    "",
)


def make_say(monkeypatch, pieces, text):
    """Tokens that carry the text on get the highest logits. All the sampler's rules still apply.

    None of them reaches across a NUL, so one inside a special token has it spelled out. In place of
    one text for every reply, a function may give the text for each prompt.
    """

    @cache
    def script_of(sampler):
        prompt = b"".join(pieces[token] for token in sampler._prompt).decode(errors="replace")
        return text(prompt) if callable(text) else text

    @cache
    def bias_after(whole, reply):
        runs = whole.encode().split(b"\0")
        script, ends = b"".join(runs), list(accumulate(map(len, runs)))
        said = b"".join(pieces[token] for token in reply)
        end = next((end for end in ends if end > len(said)), 0)
        return bias_towards(script[len(said) : end] if script.startswith(said) else b"")

    @cache
    def bias_towards(rest):
        bonus = np.array([100.0 + 20 * len(p) if rest.startswith(p) else 0 for p in pieces], "f")
        bonus[END_TOKEN] = 0 if rest else 100
        return Bias(np.arange(len(pieces)), bonus)

    def biased(sampler, row, earlier, *rules):
        sampling = _TARGET_ROW(sampler, row, earlier, *rules)
        bias = bias_after(script_of(sampler), (*sampler._reply, *earlier))
        sampling.biases = [bias, *sampling.biases]
        return sampling

    monkeypatch.setattr(Sampler, "_target_row", biased)


_TARGET_ROW = Sampler._target_row
