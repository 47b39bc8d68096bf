"""OpenAI's completion and chat routes."""
