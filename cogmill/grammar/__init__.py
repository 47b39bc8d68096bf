"""Schemas, patterns and tool calls, as masks over the tokens that may come next."""
