"""Turns a request into token ids and a reply into text, off the engine's thread."""
