"""Byte-level BPE, and how each family cuts text into words before it merges."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers


@dataclass(frozen=True)
class Recipe:
    """
    Attributes:
        splits: Patterns, each of which cuts further what those before it left.
        whole_words: A word that is a token is taken as it is, whatever the merges would make.
        composes: Text is first brought to Unicode's NFC.
        adds_bos: What to do when the model's files do not say.
    """

    splits: Sequence[str]
    whole_words: bool = False
    composes: bool = False
    adds_bos: bool = False


_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD, _SYMBOLS, _SPACES = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+", r"\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2_WORDS = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|{_SPACES}"


def _words(number: str, letters: str = r"\p{L}") -> str:
    word, symbols = f"{_LEAD}[{letters}]+", rf" ?[^\s{letters}\p{{N}}]+"
    return rf"(?i:{_CONTRACTION})|{word}|{number}|{symbols}[\r\n]*|\s*[\r\n]+|{_SPACES}"


def _words_by_case(number: str, ending: str = "") -> str:
    """A capital after a small letter begins a new word."""
    word = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{word}|{number}|{_SYMBOLS}[\r\n/]*|\s*[\r\n]+|{_SPACES}"


GPT2 = Recipe([_GPT2_WORDS])
QWEN2 = Recipe([_words(_DIGIT)], composes=True)
_STARCODER = Recipe([_DIGIT, _GPT2_WORDS])
_GPT4 = Recipe([_words(_THREE_DIGITS)])
_LLAMA3 = replace(_GPT4, whole_words=True, adds_bos=True)
_TEKKEN = Recipe([_words_by_case(_DIGIT)], whole_words=True, adds_bos=True)
_DEEPSEEK_SCRIPTS = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_NO_LETTERS_TO_DEEPSEEK = (
    r"\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d\ua790-\ua7ff\uab30-\uab6f"
    r"\x{10570}-\x{105bf}\x{10d40}-\x{10d8f}\x{16e40}-\x{1dfff}"
)
# A GGUF file holds only one of these names, which llama.cpp's converter gives out.
RECIPES = {
    **dict.fromkeys(("gpt-2", "phi-2"), GPT2),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _STARCODER),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "falcon3"), _LLAMA3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), QWEN2),
    **dict.fromkeys(("dbrx", "smaug-bpe", "chatglm-bpe"), _GPT4),
    **dict.fromkeys(("tekken", "pixtral"), _TEKKEN),
    "qwen35": Recipe([_words(_DIGIT, letters=r"\p{L}\p{M}")], composes=True),
    "glm4": replace(_GPT4, whole_words=True),
    "gpt-4o": Recipe([_words_by_case(_THREE_DIGITS, f"(?i:{_CONTRACTION})?")]),
    "deepseek-coder": Recipe([r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT]),
    "deepseek-llm": Recipe(
        [
            r"[\r\n]",
            rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_NO_LETTERS_TO_DEEPSEEK}]]+",
            r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+$",
            _DEEPSEEK_SCRIPTS,
            _DIGIT,
        ]
    ),
}


def byte_level_backend(
    vocabulary: dict[str, int], merges: Sequence[str], recipe: Recipe, prefix_space: bool = False
) -> tokenizers.Tokenizer:
    """Each of `merges` is two tokens with a space between them."""
    pairs = [merge.partition(" ")[::2] for merge in merges]
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, pairs, ignore_merges=recipe.whole_words))
    if recipe.composes:
        backend.normalizer = normalizers.NFC()
    # The last step has GPT-2's split built in, and there puts its space before the text alone.
    built_in = recipe.splits == GPT2.splits
    splits = [pre_tokenizers.Split(Regex(p), "isolated") for p in recipe.splits if not built_in]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=built_in)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend
