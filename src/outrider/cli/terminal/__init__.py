"""Replies as a person at a terminal sees them, and as a pipe gets them."""
