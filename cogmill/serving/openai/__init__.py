"""OpenAI's routes. `translate`, `failures`, `options` and all that they import need no web framework."""
