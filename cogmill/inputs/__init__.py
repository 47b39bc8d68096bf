"""Cog-style inputs, which the predictor, the commands and Replicate's API share."""
