"""The architecture of a GGML file, which the format does not record."""

import re
from pathlib import Path

from cogmill.errors import InputError, ModelError, brief
from cogmill.formats.files import first_bytes, read_json

TYPES = ("dollyv2", "falcon", "gpt2", "gptj", "gptneox", "llama", "mpt", "replit", "starcoder")

_BY_MAGIC = {b"tjgg": "llama", b"fmgg": "llama", b"ccgg": "falcon"}
_FAMILIES = {  # other names, of architectures and of well-known models
    "gptbigcode": "starcoder",
    "santacoder": "starcoder",
    "starchat": "starcoder",
    "wizardcoder": "starcoder",
    "dolly": "dollyv2",
    "pythia": "gptneox",
    "redpajama": "gptneox",
    "stablelm": "gptneox",
}


def model_type(path: Path, given: str | None) -> str:
    """The given type, or else the one that the magic number, a config.json beside the file or its name implies."""
    known = {name: name for name in TYPES} | _FAMILIES
    if given is not None:
        if _plain(given) not in known:
            raise InputError(f"model_type={brief(given)} is not one of {', '.join(TYPES)}", "model_type")
        return known[_plain(given)]
    magic = first_bytes(path)[:4]
    if magic == b"algg":
        raise ModelError(f"{path} is a GGML adapter, which no runtime applies; convert it to GGUF")
    configured = _plain(str(read_json(path.with_name("config.json"), optional=True).get("model_type")))
    named = {kind for name, kind in known.items() if name in _plain(path.stem)}
    if kind := _BY_MAGIC.get(magic) or known.get(configured) or (named.pop() if len(named) == 1 else None):
        return kind
    raise ModelError(f"{path} does not say what it is: set model_type to one of {', '.join(TYPES)}")


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
