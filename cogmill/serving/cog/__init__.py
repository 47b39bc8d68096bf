"""Cog: the bridge from its worker to the model, and its server with no Docker."""
