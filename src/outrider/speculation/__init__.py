"""Speculative decoding: proposing draft tokens, and choosing which of them to verify.

The engine calls only `speculator.py`. `drafters/` propose tokens, `estimates/` learn what a forward
pass costs and how likely a draft token is, and `planning/` decides whom to ask and what to verify.

- A *free* drafter, such as lookup, is always asked. A *costly* one, such as a draft model, is asked
  only when that is expected to pay. Otherwise it *stands down*.
- A draft token's *depth* is the number of draft tokens before it. Its *chance* is that of being
  accepted if those are, and its *survival* is the chance that it and all of those are accepted.
- A draft token that gets a row in the target's forward pass is *verified*. The others are *cut*.
- A drafter *catches up* by reading the tokens that came while it was not asked.
- A *chain* is several draft passes that a device runs with one wait, each on the last one's token.
- A *leaf* is a second choice for a draft token, which is verified beside it.
- A *probe* tries what is believed not to pay, in case that has changed.
"""
