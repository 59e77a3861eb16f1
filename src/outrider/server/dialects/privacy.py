"""Decides whose cached text a request may reuse, and how much of its own text others may."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from outrider.api.params import with_changes
from outrider.frontend.requests import GenerateRequest


def isolated(
    request: GenerateRequest, api_key: int | None, end_user: Sequence[str]
) -> GenerateRequest:
    """Give the request a cache scope that no other key, end user or salt has.

    Clients that name the same salt trust each other. Any others may be strangers, even under one
    key or user name: a gateway has one key for everybody, and a name is no secret.
    """
    params, options = request.params, request.options
    if not params.cache_salt:
        steering = request.structure, request.biases, params.allowed_token_ids, params.bad_words
        is_greedy = params.temperature == 0 and not options.chain
        # Whoever knows the whole prompt of a plain greedy reply could simply ask for it.
        private_reply = not is_greedy or any(steering)
        settings = (
            (with_changes(params, max_tokens=None), options.chain, steering)
            if private_reply
            else ()
        )
        repeatable = is_greedy or params.seed is not None
        options = replace(
            options,
            private_prompt=True,
            private_reply=private_reply,
            settings_digest=_digest(settings) if repeatable else None,
        )
    scope = _digest((api_key, end_user, params.cache_salt or None))
    return replace(request, params=with_changes(params, cache_salt=scope), options=options)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
