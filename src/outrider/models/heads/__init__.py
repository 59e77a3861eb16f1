"""Draft heads: small models that guess from the target's hidden states."""
