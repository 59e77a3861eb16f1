"""Each command is a module with a `run`. Only the one that is asked for is imported."""
