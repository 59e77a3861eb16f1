"""Which of a GGUF file's tokens are markers, which only pad, and which end a reply."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken

# Converters fill the embedding table's spare rows with these, and have given them many a type.
_PADDING = re.compile(r"\[PAD\d+\]|<dummy\d{5}>")
_MARKER = re.compile(r"<\|\w+\|>")
_ADDED_KINDS = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
# A file has room for few end tokens, but chat models are trained to stop at these as well.
_END_MARKERS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|end|>",
    "<|endoftext|>",
    "<eos>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",  # Gemma 4 begins the tool's answer, and stops there
)
# GLM has no mark for the end of its turn: it begins the next speaker's.
_GLM_SIGN, _GLM_END_MARKERS = "[gMASK]", ("<|user|>", "<|observation|>")
# In gpt-oss's Harmony format, <|end|> closes only one message of a reply, such as its reasoning.
_HARMONY_SIGN, _HARMONY_END_MARKERS = "<|channel|>", ("<|return|>", "<|call|>", "<|endoftext|>")
_KEEP_SPACE_IN_PHI = ("<unk>", "<s>", "<|endoftext|>")


def vocabulary_of(fields: Mapping[str, Any]) -> dict[str, int]:
    """Without padding, so that it is the vocabulary of the model's own tokenizer."""
    tokens, kinds = fields["tokens"], _kinds(fields)
    size = len(tokens)
    while size and kinds[size - 1] == TokenType.UNUSED:
        size -= 1
    return {
        token: index for index, token in enumerate(tokens[:size]) if not _PADDING.fullmatch(token)
    }


def added_tokens(
    fields: Mapping[str, Any], vocabulary: Mapping[str, int], named: Collection[str]
) -> list[AddedToken]:
    kinds, template = _kinds(fields), str(fields.get("tokenizer.chat_template", ""))
    typed, in_use = bool(fields.get("token_type")), {*named, *_MARKER.findall(template)}

    def is_added(token: str, kind: int) -> bool:
        if not typed:
            return token in named or bool(_MARKER.fullmatch(token))
        # Old converters left some markers typed as ordinary tokens.
        return kind in _ADDED_KINDS or (token in in_use and bool(_MARKER.fullmatch(token)))

    return [
        _added_token(fields, token, special=kinds[index] != TokenType.USER_DEFINED)
        for token, index in vocabulary.items()
        if is_added(token, kinds[index])
    ]


def end_markers(added: Collection[str]) -> list[str]:
    markers = _END_MARKERS + (_GLM_END_MARKERS if _GLM_SIGN in added else ())
    if _HARMONY_SIGN in added:
        markers = _HARMONY_END_MARKERS
    return [marker for marker in markers if marker in added]


def _kinds(fields: Mapping[str, Any]) -> list[int]:
    count = len(fields["tokens"])
    kinds: list[int] = fields.get("token_type") or [TokenType.NORMAL] * count
    if len(kinds) != count:
        raise ValueError(f"it has {count:,} tokens and {len(kinds):,} token types")
    return kinds


def _added_token(fields: Mapping[str, Any], token: str, special: bool) -> AddedToken:
    """Phi's markers swallow the white space after them, and Phi-4's that before them too."""
    phi = fields.get("general.architecture") == "phi3"
    both_sides = phi and fields.get("pre") == "dbrx"
    after = both_sides or (phi and token not in _KEEP_SPACE_IN_PHI)
    return AddedToken(token, special=special, normalized=False, lstrip=both_sides, rstrip=after)
