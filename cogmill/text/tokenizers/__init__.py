"""Text to token ids and back, whichever library holds the vocabulary."""
