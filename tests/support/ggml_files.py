"""GGML files, written here because the converters for that format no longer install."""

import struct

import sentencepiece
import torch
from safetensors.torch import load_file

from cogmill.text.tokenizers.base import sentencepiece_bytes
from support.pocket import POCKET

_LAYER = {
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "attention_norm": "input_layernorm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
    "ffn_norm": "post_attention_layernorm",
}


def _write_tensor(file, name, tensor, align=1):
    tensor = tensor.half() if tensor.ndim == 2 and "wpe" not in name else tensor.float()
    half = tensor.dtype == torch.half
    file.write(
        struct.pack(f"<{3 + tensor.ndim}i", tensor.ndim, len(name), half, *reversed(tensor.shape)) + name.encode()
    )
    file.write(bytes(-file.tell() % align) + tensor.contiguous().numpy().tobytes())


def write_pocket(path):
    """The pocket model as GGJT 3. That format has no shared KV heads, and fixes this model's MLP at 768 wide."""
    source = load_file(POCKET / "fp16/model.safetensors")
    tensors = {
        "tok_embeddings": source["model.embed_tokens.weight"],
        "norm": source["model.norm.weight"],
        "output": source["lm_head.weight"],
    }
    for layer in range(2):
        for name, module in _LAYER.items():
            weight = source[f"model.layers.{layer}.{module}.weight"]
            if name[-2:] in ("wk", "wv"):
                weight = weight.view(2, 64, 256).repeat_interleave(2, 0).flatten(0, 1)
            if name[-2:] in ("wq", "wk"):  # its RoPE pairs neighbouring channels
                weight = weight.view(4, 2, 32, 256).transpose(1, 2).flatten(0, 2)
            if "feed_forward" in name:
                weight = torch.nn.functional.pad(weight, (0, 256) if name.endswith("w2") else (0, 0, 0, 256))
            tensors[f"layers.{layer}.{name}"] = weight
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(POCKET / "fp16/tokenizer.model"))
    with path.open("wb") as file:
        file.write(b"tjgg" + struct.pack("<8i", 3, 640, 256, 256, 4, 2, 64, 1))
        for n in range(640):
            piece = b"" if pieces.is_control(n) else sentencepiece_bytes(pieces.id_to_piece(n))
            file.write(struct.pack("<i", len(piece)) + piece + struct.pack("<f", pieces.get_score(n)))
        for name, tensor in tensors.items():
            _write_tensor(file, f"{name}.weight", tensor, align=32)
    return path


def write_gpt2(path, model):
    """A transformers GPT-2 whose tokens are the ASCII characters from 1, then its end token."""
    config = model.config
    with path.open("wb") as file:
        file.write(
            b"lmgg" + struct.pack("<7i", 128, config.n_positions, config.n_embd, config.n_head, config.n_layer, 1, 128)
        )
        for piece in [*(bytes([n]) for n in range(1, 128)), b"<|endoftext|>"]:
            file.write(struct.pack("<i", len(piece)) + piece)
        for name, tensor in model.transformer.state_dict().items():
            *place, kind = name.replace("h.", "h", 1).split(".") if name.startswith("h.") else name.split(".")
            suffix = [] if place[0] in ("wte", "wpe") else ["b" if kind == "bias" else "g" if tensor.ndim == 1 else "w"]
            _write_tensor(file, "/".join(["model", *place, *suffix]), tensor.T if suffix == ["w"] else tensor)
    return path
