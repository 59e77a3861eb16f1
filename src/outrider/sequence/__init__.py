"""Requests and their sequences, which the engine and the drafters both work on."""
