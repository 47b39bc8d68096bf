"""The arithmetic. `name_triton.py` holds kernels; `name.py` holds their PyTorch twins, with the same signatures.

A twin is its kernel's specification and, unless a `*_cpu.py` has a faster one, the CPU path.
All keep three rules:

- A row's result depends on that row alone, to the last bit. Sums run in an order fixed by the card and the matrix.
- Products come back as float32 planes [splits, rows, columns]. Whoever reads them adds the planes, in order.
- Whoever writes a matrix's input writes it in that matrix's `Order`.

`prompt=True` selects tiles for many rows. It may round differently from `prompt=False`, so the engine chooses by the
kind of token and never by how many there are.
"""
