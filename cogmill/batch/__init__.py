"""Many prompts at once: in order, with a cache of finished answers, from and to files."""
