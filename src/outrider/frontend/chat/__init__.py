"""Chat templates, and the parsers that split a reply into reasoning, text and tool calls."""
