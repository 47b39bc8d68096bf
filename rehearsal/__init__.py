"""`cog build` and a prediction, rehearsed in a folder with no Docker."""
