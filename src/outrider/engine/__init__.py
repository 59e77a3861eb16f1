"""Continuous batching: the scheduler, the step, and the thread that runs them."""
