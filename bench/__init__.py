"""The benchmark and the soak test. They use the installed package, and are not part of it."""
