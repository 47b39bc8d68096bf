"""The work behind the commands, their shared flags and their help. `cli.py` parses their arguments."""
