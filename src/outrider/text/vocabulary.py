"""Compares a draft's vocabulary with its target's."""

from outrider.text.tokenizer import Tokenizer


def vocabulary_difference(target: Tokenizer, draft: Tokenizer) -> str | None:
    """Say how their token ids mean other bytes, if they do. Either may have more added tokens."""
    shared = min(len(target.pieces), len(draft.pieces))
    if differing := [i for i in range(shared) if target.pieces[i] != draft.pieces[i]]:
        first = differing[0]
        return (
            f"{len(differing):,} of {shared:,} tokens differ, the first being id {first}, "
            f"{_shown(target, first)} in the target and {_shown(draft, first)} in the draft"
        )
    for role, tokenizer in (("target", target), ("draft", draft)):
        beyond = range(shared, len(tokenizer.pieces))
        if extra := [i for i in beyond if tokenizer.pieces[i] and i not in tokenizer.added]:
            return (
                f"only the {role} has {len(extra):,} more tokens, the first being id "
                f"{extra[0]}, {_shown(tokenizer, extra[0])}"
            )
    return None


def _shown(tokenizer: Tokenizer, token: int) -> str:
    return repr(tokenizer.pieces[token].decode(errors="backslashreplace"))
