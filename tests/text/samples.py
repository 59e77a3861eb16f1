"""Texts on which tokenizers tend to part ways."""

import random

FRAGMENTS = (
    *("Hello", " world", "camelCaseHTTPServer", "I'LL", " we've", "'s", "1234567", " 3.14", "½"),
    *(" ", "  ", " " * 19, "\t", "\n", "\n\n", "\r\n", "\N{NO-BREAK SPACE}", "\0"),
    *("naïve", "e\N{COMBINING ACUTE ACCENT}", " Привет", "你好世界", "한국어", " नमस्ते", "مرحبا"),
    *("🐎", "👩\N{ZERO WIDTH JOINER}🚀", "def f(x):\n    return x**2", "a/b//\n/", "##", "...!?"),
)


def mixed_texts(count, markers=()):
    choices, parts = random.Random(0), [*FRAGMENTS, *markers]
    return ["", *parts, *("".join(choices.choices(parts, k=8)) for _ in range(count))]
