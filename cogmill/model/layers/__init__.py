"""The parts that a model is made of, and how each is loaded."""
