"""Fill-in-the-middle (FIM) prompts, which ask a code model to join a prefix and a suffix."""

from collections.abc import Sequence
from dataclasses import dataclass

from outrider.api.errors import RequestError
from outrider.text.tokenizer import SENTENCEPIECE_SPACE, Tokenizer

_BAR, _GAP = "\N{FULLWIDTH VERTICAL LINE}", SENTENCEPIECE_SPACE
# What each family calls the tokens before the prefix, the suffix and the middle.
_FIM_TOKENS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    (f"{_GAP}<PRE>", f"{_GAP}<SUF>", f"{_GAP}<MID>"),
    tuple(f"<{_BAR}fim{_GAP}{name}{_BAR}>" for name in ("begin", "hole", "end")),
)
_FILE_SEPARATORS = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
_ENDS = (*_FILE_SEPARATORS, "<|fim_pad|>", "<fim_pad>", "<|endoftext|>", f"{_GAP}<EOT>")


@dataclass(frozen=True, kw_only=True)
class Infill:
    """A FIM request, with the names and texts of other `files`. Errors name the field `param`."""

    prefix: str
    suffix: str
    param: str
    files: Sequence[tuple[str, str]] = ()

    @property
    def characters(self) -> int:
        return sum(map(len, (self.prefix, self.suffix, *map("".join, self.files))))


def encode_infill(infill: Infill, tokenizer: Tokenizer) -> list[int]:
    found = ([tokenizer.token_named(name) for name in family] for family in _FIM_TOKENS)
    fim_tokens = next((tokens for tokens in found if None not in tokens), [])
    if not fim_tokens:
        raise RequestError(
            f"{infill.param} needs a model that can fill in the middle, and this one's "
            f"vocabulary has no {_FIM_TOKENS[0][0]} or the like",
            infill.param,
        )
    separator = tokenizer.token_named(*_FILE_SEPARATORS)
    sections = [(separator, f"{name}\n{text}\n") for name, text in infill.files]
    sections += [(separator, "\n")] * bool(infill.files)
    sections += zip(fim_tokens, (infill.prefix, infill.suffix, ""), strict=True)
    tokens = tokenizer.encode("", add_special_tokens=True)
    for token, text in sections:
        tokens += ([] if token is None else [token]) + tokenizer.encode_verbatim(text)
    return tokens


def infill_ends(tokenizer: Tokenizer) -> list[int]:
    return [token for token in map(tokenizer.token_named, _ENDS) if token is not None]
