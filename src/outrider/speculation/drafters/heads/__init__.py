"""Drafters for heads, whose state lies in the target's pages and so never needs to catch up."""
