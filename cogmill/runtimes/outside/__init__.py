"""Runtimes that take their logits from another project's library."""
