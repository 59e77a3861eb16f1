"""Turns a `Config` into running models. `loader.load` goes through these modules in order.

- `resolve` finds each checkpoint, and reads its headers and its tokenizer, but no weights.
- `draft_choice` picks among `head_store`, `published_heads` and `known_drafts`.
- `plan` checks that everything fits.
- `memory` sizes the context and the KV cache for that plan.
- `start` puts the weights on a back end. `costs` then times them for the planner.
"""
