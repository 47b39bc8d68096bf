"""A model's shape, as its config.json and its architecture give it."""
