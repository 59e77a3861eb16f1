"""Models on the Hugging Face hub, whose headers are checked before their weights are downloaded."""
