"""Resolves a configuration to models, checks that they fit, and starts them."""
