"""The matcher's native code. Every loop in it is bounded by a constant or by the new tokens."""
