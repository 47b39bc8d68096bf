"""Reading an answer as it arrives: stop strings, thoughts and tool calls."""
