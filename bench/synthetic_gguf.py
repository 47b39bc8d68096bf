"""GGUF files with a real model's shapes and random blocks."""

from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from bench.gguf_files import add_llama_settings, finish
from bench.synthetic import Shape, write_config
from cogmill.formats.config.model import EMBEDDING, HEAD, layer_of, read_config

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


def write_model(folder: Path, shape: Shape) -> Path:
    """A Llama in Q4_K_M, which gives six bits to the head, and to the values and the MLP's output in half the layers.

    The folder also gets a config.json, from which adapters take their shapes.
    """
    folder.mkdir(parents=True, exist_ok=True)
    write_config(folder, shape, "float16")
    config, random, writer = read_config(folder), np.random.default_rng(0), gguf.GGUFWriter(folder / "m.gguf", "llama")
    add_llama_settings(writer, folder)
    special, spelt = ["<unk>", "<s>", "</s>"], [f"<0x{n:02X}>" for n in range(256)]
    words = [f"▁w{n}" for n in range(len(special) + len(spelt), shape.vocabulary)]
    kinds = gguf.TokenType
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*special, *spelt, *words])
    writer.add_token_scores([0.0] * shape.vocabulary)
    writer.add_token_types([kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.BYTE] * 256, *[kinds.NORMAL] * len(words)])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape.layers)
    for module, width in config.norms().items():
        writer.add_tensor(f"{names.get_name(module)}.weight", random.uniform(0.5, 1.5, width).astype(np.float32))
    for module, (inputs, outputs) in (config.matrices() | {EMBEDDING: (shape.hidden, shape.vocabulary)}).items():
        past_first = layer_of(module) - shape.layers // 8
        favoured = not 0 <= past_first < 7 * shape.layers // 8 - shape.layers // 8 or past_first % 3 == 2
        stored = "Q6_K" if module == HEAD or (favoured and module.endswith(("v_proj", "down_proj"))) else "Q4_K"
        size = {EMBEDDING: 1, HEAD: 2 / inputs**0.5}.get(module, 0.5 / inputs**0.5)
        blocks = random_blocks(stored, outputs, inputs, size, random)
        writer.add_tensor(f"{names.get_name(module)}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType[stored])
    finish(writer)
    return folder
