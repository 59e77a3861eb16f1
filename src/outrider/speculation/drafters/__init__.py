"""The drafters, which propose tokens for the target model to verify. See `interface.py`."""
