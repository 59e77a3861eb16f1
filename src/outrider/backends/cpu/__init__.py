"""The fast CPU back end: packed weights, and passes replayed over generated kernels."""
