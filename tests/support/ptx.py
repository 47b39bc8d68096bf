"""The few PTX instructions that the kernels inline, for Triton's interpreter, which has none."""

import re

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle


def _permute_bytes(a, b, selectors):
    """Each of the four low nibbles picks a byte. A nibble's top bit would spread that byte's sign, and is never set."""
    assert not np.any(selectors & 0x8888)
    both = np.uint64(b) << np.uint64(32) | np.uint64(a)
    picked = [(both >> np.uint64(8 * (selectors >> 4 * n & 7)) & 0xFF) << 8 * n for n in range(4)]
    return np.uint32(sum(picked))


_OTHERS = {
    "shr.u32": np.right_shift,
    "shl.b32": np.left_shift,
    "and.b32": np.bitwise_and,
    "mov.b32": np.uint32,
    "prmt.b32": _permute_bytes,
}


def inline_asm_elementwise(asm, constraints, args, dtype, is_pure, pack):
    assert pack == 2 and constraints == ",".join(["=r"] + ["r"] * len(args))
    arrays = np.broadcast_arrays(*(arg.handle.data for arg in args))
    values = {f"${n}": np.ascontiguousarray(array).view(np.uint32) for n, array in enumerate(arrays, 1)}
    for name, operands in re.findall(r"(?<![.\w])(\w+\.\w+) ([^;]+);", asm):
        target, *sources = operands.split(", ")
        operands = [values[source] if source in values else np.uint32(int(source, 0)) for source in sources]
        if name == "lop3.b32":
            a, b, c, table = operands
            terms = [
                (a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8) if table >> i & 1
            ]
            values[target] = np.bitwise_or.reduce(terms)
        else:
            values[target] = _OTHERS[name](*operands)
    return tl.tensor(
        TensorHandle(values["$0"].view(np.float16 if dtype == tl.float16 else np.int16), dtype),
        tl.block_type(dtype, list(args[0].shape)),
    )
