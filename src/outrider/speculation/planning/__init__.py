"""The planner, which decides in each step which drafters to ask and which tokens to verify.

`planner.py` goes through the rest in this order:

1. `policy.py`: what the user's settings allow or force.
2. `pace.py` and `fairness.py`: what time is worth, and how much of it each sequence can spare.
3. `drafting.py` gathers draft tokens. It asks a costly drafter where `valuation.py` expects a gain.
   `chains.py` says for how many passes, and `backoff.py` spares that weighing while none pays.
4. `tradeoff.py`: which draft tokens get rows. `leaves.py` lets second choices compete for them.
5. `exploration.py` adds a probe now and then, of a drafter or of further rows.
"""
