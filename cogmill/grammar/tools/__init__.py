"""The grammars of tool calls, in each family's spelling."""
