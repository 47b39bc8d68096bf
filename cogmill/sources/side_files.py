"""Which config and tokenizer go with weights that lie in a subfolder."""

from pathlib import Path

_CONFIG = ("config.json", "generation_config.json")
_QUANTIZATION = ("quantize_config.json", "quant_config.json")
_VOCABULARY = ("tokenizer.json", "tokenizer.model")
CHAT = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json")
TOKENIZER = (*_VOCABULARY, "added_tokens.json", *CHAT)
NAMES = (*_CONFIG, *_QUANTIZATION, *TOKENIZER)


def side_files(root: Path, subfolder: Path) -> dict[str, Path]:
    """The subfolder's own files, by name. The root fills in for a config or a tokenizer that it lacks altogether."""

    def has(*names: str) -> bool:
        return any((subfolder / name).exists() for name in names)

    inherited = [
        *(() if has("config.json") else _CONFIG),
        *(() if has("config.json", *_QUANTIZATION) else _QUANTIZATION),
        *(() if has(*_VOCABULARY) else (*TOKENIZER, "generation_config.json")),  # which names the end tokens
    ]
    files = [*(root / name for name in inherited), *(subfolder / name for name in NAMES)]
    return {file.name: file for file in files if file.exists()}
