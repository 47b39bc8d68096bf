"""The routes that vLLM adds to OpenAI's, in its shapes."""
