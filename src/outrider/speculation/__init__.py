"""Guessing tokens, and choosing which guesses to verify."""
