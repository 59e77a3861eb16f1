"""Learns, while serving, what a forward pass costs and how likely a draft token is."""
