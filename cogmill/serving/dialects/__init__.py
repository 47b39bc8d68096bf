"""The protocols that the servers speak. Each translates its requests to prompts and `Params`, and the answers back."""
