"""Each operation in plain PyTorch or NumPy: its specification, and what runs where no kernel can."""
