"""The kinds of attention, one to a file. Each is a dataclass of settings with a `forward`."""
