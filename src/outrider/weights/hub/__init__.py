"""Models on the Hugging Face hub, which are looked into before they are downloaded."""
