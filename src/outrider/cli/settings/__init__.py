"""From flags, variables and a file to one checked set of settings."""
