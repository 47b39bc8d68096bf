"""The files whose content is a model or an adapter."""

from pathlib import Path

from cogmill.formats.peft import WEIGHT_FILES

_SIDE_FILES = (
    "adapter_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "quant_config.json",
    "quantize_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
)


def adapter_files(path: Path) -> list[Path]:
    """Those whose digests identify an adapter."""
    if path.is_dir():
        return with_side_files([path / file for file in WEIGHT_FILES], path)
    return with_side_files([path], path.parent)


def with_side_files(weights: list[Path], folder: Path) -> list[Path]:
    beside = [] if weights[0].suffix == ".gguf" else [folder / name for name in _SIDE_FILES]
    return [file for file in (*weights, *beside) if file.exists()]
