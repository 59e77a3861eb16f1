"""Draft heads: small models that draft tokens from the target's hidden states."""
