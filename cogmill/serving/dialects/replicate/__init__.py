"""Replicate's HTTP API, over the function that Cog's predictor calls."""
