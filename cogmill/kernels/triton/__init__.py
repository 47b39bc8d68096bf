"""The operations for a GPU. Importing any module here needs Triton."""
