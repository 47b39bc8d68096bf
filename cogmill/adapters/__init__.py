"""LoRA adapters, from their files to the device: read, packed, and kept by the digest of their content."""
