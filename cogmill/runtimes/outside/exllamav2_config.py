"""A model's config.json, rewritten so that exllamav2 reads all of it, or refused where it would be misread."""

from pathlib import Path
from typing import Any

from cogmill.errors import ModelError, brief
from cogmill.formats.config import architectures
from cogmill.formats.config.architectures import architecture_of
from cogmill.formats.config.model import check_causal, with_defaults
from cogmill.formats.files import read_json
from cogmill.formats.quantizers.settings import QuantizationConfig

# exllamav2 loads any other name as Llama, after printing a line.
_CAUSAL = (
    "Cohere Cohere2 Dbrx GPTBigCode Gemma Gemma2 Gemmoe Glm4 Granite Index InternLM2 Llama MiniCPM Mistral Mixtral "
    "Orion Phi3 Qwen2 Qwen3 Qwen3Moe Starcoder2 Yi"
)
ARCHITECTURES = {f"{name}ForCausalLM" for name in _CAUSAL.split()} | {
    "GPT2LMHeadModel",
    # Of these, only the language model is used.
    "Gemma3ForConditionalGeneration",
    "Mistral3ForConditionalGeneration",
    "Qwen2VLForConditionalGeneration",
    "Qwen2_5_VLForConditionalGeneration",
}


def rewritten(folder: Path, settings: QuantizationConfig) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config for the library, and the language model's settings with their RoPE scaling intact.

    The library is told of linear scaling only. For the other kinds it is given tables.
    """
    path = folder / "config.json"
    content = read_json(path)
    check_causal(content, path)
    if (name := architecture_of(content)) in architectures.ARCHITECTURES:
        content = with_defaults(content, architectures.ARCHITECTURES[name])
    name = next((known for known in ARCHITECTURES if known.lower() == f"{name}forcausallm"), name)
    if name not in ARCHITECTURES:
        raise ModelError(f"{path}: the architecture {brief(name)} is not supported by native or by exllamav2")

    inner = content.get("text_config")
    text = content | (inner if isinstance(inner, dict) else {})
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise ModelError(f"{path}: exllamav2 cannot apply the RoPE settings {brief(rope)}")
    kind = str(rope.get("rope_type", rope.get("type", "default")))
    kind = {"su": "longrope", "mrope": "default"}.get(kind, kind)  # for text alone, mrope is plain RoPE

    for_library = {key: value for key, value in content.items() if key not in ("rope_scaling", "rope_parameters")}
    if isinstance(inner, dict):
        for_library["text_config"] = {key: value for key, value in inner.items() if key != "rope_scaling"}
    for_library |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    for_library |= {"architectures": [name], "quantization_config": {"checkpoint_format": settings.format or "gptq"}}
    if kind == "linear":
        for_library["rope_scaling"] = {"type": "linear", "factor": rope.get("factor")}
    scaling = {key: value for key, value in rope.items() if key != "partial_rotary_factor"} | {"rope_type": kind}
    return for_library, text | {"rope_scaling": scaling, "rope_parameters": None, "partial_rotary_factor": None}
