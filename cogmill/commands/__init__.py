"""The work behind the commands. `cli.py` parses their arguments."""
