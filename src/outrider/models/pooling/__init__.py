"""Models that pool a text's hidden states into one vector, or into one score of relevance."""
