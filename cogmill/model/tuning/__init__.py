"""`cogmill warm --tune`: launch settings timed on this card, and kept for the next start."""
