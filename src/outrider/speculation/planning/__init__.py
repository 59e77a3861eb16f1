"""What is decided in each step: whom to ask for guesses, and which guesses to verify.

`planner.py` goes through the rest in this order:

1. `overrides.py`: what the user's settings allow or force.
2. `pace.py` and `fairness.py`: what time is worth, and how much of it each request can spare.
3. `drafting.py` gathers guesses. It puts to a costly drafter those of its `questions.py` that
   `valuation.py` expects to pay.
4. `tradeoff.py`: which guesses get rows.
5. `exploration.py` adds a probe now and then, of a drafter or of further rows.
"""
