"""The HTTP API: several dialects over one generation call."""
