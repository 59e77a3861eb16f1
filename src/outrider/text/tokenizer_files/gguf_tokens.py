"""Sorts a GGUF file's tokens into added tokens, padding, and those that end a reply."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken

# Converters fill the embedding table's spare rows with these, and have given them various types.
_PADDING = re.compile(r"\[PAD\d+\]|<dummy\d{5}>")
_CONTROL_TOKEN = re.compile(r"<\|\w+\|>")
_ADDED_KINDS = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
# A file has room for few end tokens, but chat models are trained to stop at these as well.
_END_TOKENS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|end|>",
    "<|endoftext|>",
    "<eos>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",  # Gemma 4 begins the tool's response, and stops there.
)
# GLM has no token for the end of its turn: it begins the next speaker's.
_GLM_TOKEN, _GLM_END_TOKENS = "[gMASK]", ("<|user|>", "<|observation|>")
# In gpt-oss's Harmony format, <|end|> closes only one message of a reply, such as its reasoning.
_HARMONY_TOKEN, _HARMONY_END_TOKENS = "<|channel|>", ("<|return|>", "<|call|>", "<|endoftext|>")
_KEEP_SPACE_IN_PHI = ("<unk>", "<s>", "<|endoftext|>")


def vocabulary_of(fields: Mapping[str, Any]) -> dict[str, int]:
    """Return the vocabulary without padding, as the model's original tokenizer has it."""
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
    typed, in_use = bool(fields.get("token_type")), {*named, *_CONTROL_TOKEN.findall(template)}

    def is_added(token: str, kind: int) -> bool:
        if not typed:
            return token in named or bool(_CONTROL_TOKEN.fullmatch(token))
        # Old converters left some control tokens typed as ordinary tokens.
        return kind in _ADDED_KINDS or (token in in_use and bool(_CONTROL_TOKEN.fullmatch(token)))

    return [
        _added_token(fields, token, special=kinds[index] != TokenType.USER_DEFINED)
        for token, index in vocabulary.items()
        if is_added(token, kinds[index])
    ]


def end_of_turn_tokens(added: Collection[str]) -> list[str]:
    ends = _END_TOKENS + (_GLM_END_TOKENS if _GLM_TOKEN in added else ())
    if _HARMONY_TOKEN in added:
        ends = _HARMONY_END_TOKENS
    return [token for token in ends if token in added]


def _kinds(fields: Mapping[str, Any]) -> list[int]:
    count = len(fields["tokens"])
    kinds: list[int] = fields.get("token_type") or [TokenType.NORMAL] * count
    if len(kinds) != count:
        raise ValueError(f"it has {count:,} tokens and {len(kinds):,} token types")
    return kinds


def _added_token(fields: Mapping[str, Any], token: str, special: bool) -> AddedToken:
    """Describe an added token. Phi's strip the white space after them, and Phi-4's before too."""
    phi = fields.get("general.architecture") == "phi3"
    both_sides = phi and fields.get("pre") == "dbrx"
    after = both_sides or (phi and token not in _KEEP_SPACE_IN_PHI)
    return AddedToken(token, special=special, normalized=False, lstrip=both_sides, rstrip=after)
