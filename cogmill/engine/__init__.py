"""Running requests: the scheduler and loop that all runtimes share, and the native model."""
