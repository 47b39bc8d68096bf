"""Model and adapter files: paths in, plain records out. Every file is treated as untrusted."""
