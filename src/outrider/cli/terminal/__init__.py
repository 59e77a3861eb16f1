"""Prints replies to a terminal or a pipe, and reads a chat's turns."""
