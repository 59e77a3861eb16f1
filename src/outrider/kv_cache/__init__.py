"""The paged KV cache and its prefix cache: bookkeeping in integers, with no tensors.

A *page* (vLLM's block) holds the keys and values of `PAGE_TOKENS` positions. A sequence's
`PageTable` takes pages from a `PagePool`, and *publishes* them to the prefix cache for reuse.
`hybrid.py` extends both for models with sliding-window or recurrent layers.
"""
