"""Checks that a draft model shares the target's vocabulary."""

from outrider.api.errors import ModelError
from outrider.text.tokenizer import Tokenizer

_ADVICE = "choose a draft from the target's own family, or leave out the draft to use lookup alone"


def require_same_vocabulary(target: Tokenizer, draft: Tokenizer, draft_name: str) -> None:
    """Refuse a draft whose token ids mean other bytes. Either side may have more added tokens."""
    refusal = f"the draft {draft_name} does not share the target's vocabulary"
    shared = min(len(target.pieces), len(draft.pieces))
    if differing := [i for i in range(shared) if target.pieces[i] != draft.pieces[i]]:
        first = differing[0]
        raise ModelError(
            f"{refusal}: {len(differing):,} of {shared:,} tokens differ, the first being id "
            f"{first}, {_shown(target, first)} in the target and {_shown(draft, first)} in the "
            f"draft; {_ADVICE}"
        )
    for role, tokenizer in (("target", target), ("draft", draft)):
        beyond = range(shared, len(tokenizer.pieces))
        if extra := [i for i in beyond if tokenizer.pieces[i] and i not in tokenizer.added]:
            raise ModelError(
                f"{refusal}: only the {role} has {len(extra):,} more tokens, the first being id "
                f"{extra[0]}, {_shown(tokenizer, extra[0])}; {_ADVICE}"
            )


def _shown(tokenizer: Tokenizer, token: int) -> str:
    return repr(tokenizer.pieces[token].decode(errors="backslashreplace"))
