"""Who holds which page of keys and values, in integers only."""
