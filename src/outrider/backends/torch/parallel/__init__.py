"""Tensor parallelism whose results have the same bits at any number of ranks.

Every matrix is split by its outputs, so no sum is ever split, and ranks only gather. Rank 0, the
leader, plans and samples. The followers repeat its forward passes on their own shards.
"""
