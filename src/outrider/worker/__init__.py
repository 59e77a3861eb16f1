"""A model together with its KV cache: page tables and tokens in, samples out."""
