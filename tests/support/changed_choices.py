"""Models for which commit 332048c chose another context or config by itself. See fixtures/released/choices.sqlite."""

import json
import shutil

from support import pocket

REQUESTS = [{"seed": 1, "max_new_tokens": 6}, {"n": 2, "max_new_tokens": 6, "temperature": 1.5}]
PROMPTS = ["One,", "One,", "Tell me"]


def models(root):
    """`LLM`'s keywords, by name. The cache holds these files' digests, so not a byte of them may change."""

    def edited(name, **keys):
        folder = pocket.copy("fp16", root / name)
        content = json.loads((folder / "config.json").read_text()) | keys
        (folder / "config.json").write_text(json.dumps({k: v for k, v in content.items() if v is not None}))
        return folder

    scaling = {"type": "linear", "factor": 4.0}
    vicuna = edited("vicuna", max_position_embeddings=4096, max_sequence_length=16384, rope_scaling=scaling)
    qwen = edited("qwen", architectures=["Qwen2ForCausalLM"], max_position_embeddings=None)
    nested = edited("nested", max_position_embeddings=300).parent
    shutil.copytree(edited("root", rms_norm_eps=1e-4), nested, dirs_exist_ok=True)
    return {
        "vicuna": {"model": vicuna},
        "vicuna, held down by the cache": {"model": vicuna, "cache_tokens": 8192, "rope_alpha": 2},
        "no declared length": {"model": qwen},
        "no declared length, scaled": {"model": qwen, "rope_scale": 2},
        "subfolder": {"model": nested, "model_file": "fp16/model.safetensors"},
        "subfolder, context given": {"model": nested, "model_file": "fp16/model.safetensors", "max_seq_len": 200},
    }
