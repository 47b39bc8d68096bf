"""The `cogmill` command: one file for each subcommand, and their shared flags and help."""
