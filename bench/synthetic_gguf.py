"""GGUF files with a real model's shapes and random blocks."""

import gguf
import numpy as np
from numpy.typing import NDArray

# Where each type's block has its float16 scales or steps.
_HALVES = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,)} | dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2))
# The size of the second over the first, at which random codes give weights with a mean of 0.
_CENTRING = {"Q4_1": -7.5, "Q5_1": -15.5, "Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}


def random_blocks(name: str, outputs: int, inputs: int, size: float, random: np.random.Generator) -> NDArray[np.uint8]:
    """Rows of random blocks of a GGUF type, whose weights have a root mean square of about `size`."""
    stored = gguf.GGMLQuantizationType[name]
    weights, block_bytes = gguf.GGML_QUANT_SIZES[stored]
    count = outputs * inputs // weights
    blocks = np.frombuffer(bytearray(random.bytes(count * block_bytes)), np.uint8).reshape(count, block_bytes)

    def set_scales(rows: NDArray[np.uint8], typical: float) -> None:
        scales = typical * random.uniform(0.5, 1.5, (len(rows), 1))
        if name == "MXFP4":
            rows[:, :1] = np.round(np.log2(scales)) + 128
            return
        for at, factor in zip(_HALVES.get(name, (0,)), (1, _CENTRING.get(name, 0)), strict=False):
            rows[:, at : at + 2] = (scales * factor).astype(np.float16).view(np.uint8)

    set_scales(sample := blocks[:64].copy(), 1)
    set_scales(blocks, size / float(gguf.quants.dequantize(sample, stored).std()))
    return blocks.reshape(outputs, -1)
