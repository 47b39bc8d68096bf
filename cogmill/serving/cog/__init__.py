"""Cog: the predictor's inputs, their schema, streaming, and starting the server."""
