"""The marks by which chat models set reasoning and tool calls apart from their answer."""

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
CALL_LIST_OPEN = "<|tool_call|>"

# These reach a reply's text even where a tokenizer calls them special.
MARKERS = (THINK_OPEN, THINK_CLOSE, CALL_OPEN, CALL_CLOSE, CALL_LIST_OPEN)
