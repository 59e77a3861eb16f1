"""Kernel generators. Calling one emits machine code; it computes nothing itself.

No result may depend on how many rows share a pass or on which thread takes an item.
"""
