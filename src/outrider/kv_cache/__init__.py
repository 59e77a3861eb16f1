"""Who holds which page of keys and values, and which may be reused, in integers only."""
