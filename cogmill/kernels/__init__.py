"""The arithmetic. `ops.py` has the signatures, and three folders implement them under the same file names.

`reference/` is plain PyTorch: the specification, which runs anywhere. `triton/` is for GPUs, and `cpu/` is C.
"""
