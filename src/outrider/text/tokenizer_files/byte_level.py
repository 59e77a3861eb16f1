"""Byte-level BPE, and each family's pre-tokenizer, which splits text into words before merging."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers


@dataclass(frozen=True)
class BpeConfig:
    """How a family of byte-level tokenizers prepares text for BPE.

    Attributes:
        splits: Regexes, each of which further splits what the earlier ones left.
        ignore_merges: Whether a word that is a token is taken whole, whatever the merges say.
        nfc: Whether text is first normalized to Unicode's NFC.
        add_bos: Whether to add a BOS, if the model's files do not say.
    """

    splits: Sequence[str]
    ignore_merges: bool = False
    nfc: bool = False
    add_bos: bool = False


_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD, _SYMBOLS, _SPACES = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+", r"\s+(?!\S)|\s+"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2_WORDS = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|{_SPACES}"


def _words(number: str, letters: str = r"\p{L}") -> str:
    word, symbols = f"{_LEAD}[{letters}]+", rf" ?[^\s{letters}\p{{N}}]+"
    return rf"(?i:{_CONTRACTION})|{word}|{number}|{symbols}[\r\n]*|\s*[\r\n]+|{_SPACES}"


def _words_by_case(number: str, ending: str = "", only: str = "", slash: str = "/") -> str:
    """Return a regex for words, in which a capital after a small letter begins a new one."""
    upper, lower = f"[{_UPPER}{only}]", f"[{_LOWER}{only}]"
    word = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{word}|{number}|{_SYMBOLS}[\r\n{slash}]*|\s*[\r\n]+|{_SPACES}"


GPT2 = BpeConfig([_GPT2_WORDS])
QWEN2 = BpeConfig([_words(_DIGIT)], nfc=True)
_STARCODER = BpeConfig([_DIGIT, _GPT2_WORDS])
_GPT4 = BpeConfig([_words(_THREE_DIGITS)])
_LLAMA3 = replace(_GPT4, ignore_merges=True, add_bos=True)
_TEKKEN = BpeConfig([_words_by_case(_DIGIT)], ignore_merges=True, add_bos=True)
_ENDING = f"(?i:{_CONTRACTION})?"
KIMI = BpeConfig(
    [r"\p{Han}+|" + _words_by_case(_THREE_DIGITS, _ENDING, only=r"&&[^\p{Han}]", slash="")],
    ignore_merges=True,
)
_DEEPSEEK_SCRIPTS = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_NO_LETTERS_TO_DEEPSEEK = (
    r"\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d\ua790-\ua7ff\uab30-\uab6f"
    r"\x{10570}-\x{105bf}\x{10d40}-\x{10d8f}\x{16e40}-\x{1dfff}"
)
# A GGUF file holds only one of these names, which llama.cpp's converter assigns.
PRE_TOKENIZERS = {
    **dict.fromkeys(("gpt-2", "phi-2", "roberta-bpe"), GPT2),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _STARCODER),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "falcon3"), _LLAMA3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), QWEN2),
    **dict.fromkeys(("dbrx", "smaug-bpe", "chatglm-bpe"), _GPT4),
    **dict.fromkeys(("tekken", "pixtral"), _TEKKEN),
    **dict.fromkeys(("glm4", "glm5"), replace(_GPT4, ignore_merges=True)),
    "qwen35": BpeConfig([_words(_DIGIT, letters=r"\p{L}\p{M}")], nfc=True),
    "gpt-4o": BpeConfig([_words_by_case(_THREE_DIGITS, _ENDING)]),
    "kimi-k2": KIMI,
    "deepseek-coder": BpeConfig([r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT]),
    "deepseek-llm": BpeConfig(
        [
            r"[\r\n]",
            rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_NO_LETTERS_TO_DEEPSEEK}]]+",
            r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+$",
            _DEEPSEEK_SCRIPTS,
            _DIGIT,
        ]
    ),
    "deepseek-v3": BpeConfig(
        [
            _THREE_DIGITS,
            "[\u4e00-\u9fa5\u3040-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
            rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|\s*[\r\n]+|{_SPACES}",
        ]
    ),
}


def byte_level_backend(
    vocabulary: dict[str, int], merges: Sequence[str], config: BpeConfig, prefix_space: bool = False
) -> tokenizers.Tokenizer:
    """Build the tokenizer. Each of `merges` is two tokens with a space between them."""
    pairs = [merge.partition(" ")[::2] for merge in merges]
    backend = tokenizers.Tokenizer(
        models.BPE(vocabulary, pairs, ignore_merges=config.ignore_merges)
    )
    if config.nfc:
        backend.normalizer = normalizers.NFC()
    # The last step has GPT-2's split built in, and there puts its space before the text alone.
    built_in = config.splits == GPT2.splits
    splits = [pre_tokenizers.Split(Regex(p), "isolated") for p in config.splits if not built_in]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=built_in)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend
