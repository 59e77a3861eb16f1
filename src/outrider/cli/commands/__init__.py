"""A module for each command, with its `run`. Only the one that is asked for is imported."""
