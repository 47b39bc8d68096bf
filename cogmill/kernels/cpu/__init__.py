"""The operations for a CPU, in float32. Each Python file calls the C file of its name in `src/`."""
