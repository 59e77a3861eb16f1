"""The kinds of feed-forward block, one to a file. Each is a dataclass with a `forward`."""
