"""Checkpoints of real sizes whose files hold only a header."""

import json
import math
import shutil

from cogmill.formats.config.model import HEAD, read_config
from support import pocket


def llama_70b(folder):
    """In GPTQ, with 4 bits and groups of 128."""
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 32000}
    sizes |= {"num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 131072}
    quantization = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False}
    (folder / "config.json").write_text(
        json.dumps({"model_type": "llama", "quantization_config": quantization} | sizes)
    )
    for file in (pocket.POCKET / "fp16").glob("tokenizer*"):
        shutil.copy(file, folder)
    config = read_config(folder)
    tensors = {f"{module}.weight": ("F16", [width]) for module, width in config.norms().items()}
    tensors |= {f"{module}.weight": ("F16", [32000, 8192]) for module in (HEAD, *config.embeddings())}
    for module, (inputs, outputs) in config.matrices().items():
        if module != HEAD:
            tensors[f"{module}.qweight"] = "I32", [inputs // 8, outputs]
            tensors[f"{module}.qzeros"] = "I32", [inputs // 128, outputs // 8]
            tensors[f"{module}.scales"] = "F16", [inputs // 128, outputs]

    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * int(dtype[1:]) // 8
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return folder
