"""Calls in child processes, for work on untrusted input that may crash, hang or take all the memory."""
