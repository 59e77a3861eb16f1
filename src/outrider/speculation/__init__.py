"""Guessing tokens, and choosing which guesses to verify.

`speculator.py` is all that the engine calls. `drafters/` guess, `estimates/` learn what a pass
costs and how likely a guess is, and `planning/` decides whom to ask and what to verify.

The words that they share:

- A *subject* is a request as drafters see it, and its *track* is what the planner keeps about it.
- A *bid* is one request's part in one step: its guesses, and how many of them get rows.
- A *source* is a drafter together with what has been learned about it. A *free* one is always
  asked, and a *costly* one only when that is expected to pay. Otherwise it *stands down*.
- A guess's *depth* is the number of guesses before it. Its *chance* is that of being right if
  those are, and its *survival* is that of it and all of those being right.
- A guess that gets a row is *verified*, and is then called a *draft*. The others are *cut*.
- To *catch up* is for a drafter to read the tokens that came while it was not asked.
- A *probe* tries what is believed not to pay, in case that has changed.
- A drafter that has failed is *benched*: it is not asked for a while.
"""
