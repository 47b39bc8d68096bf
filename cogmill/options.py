"""How to load a model. Each field is a keyword of `LLM`, a flag of the commands and a `COGMILL_*` variable."""

import os
import re
from collections.abc import Mapping, Sequence
from ipaddress import IPv6Address, ip_address
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import BeforeValidator, Field, PositiveFloat, field_validator, model_validator

from cogmill.errors import InputError, brief
from cogmill.settings import Settings

MAX_DRAFTS = 15  # of one sequence in one step
_MOST_ROWS = 256  # in a decode step
# `cogmill serve` runs Cog's server in a folder of its own, and says in this variable where `weights/` is.
PROJECT_VARIABLE = "COGMILL_PROJECT_FOLDER"
# A name that ends in a number is an address to the resolver, which reads `127.1` and `0x7f000001` as 127.0.0.1.
_HOST = re.compile(r"([\w-]{1,63}\.)*(?!(\d+|0x[0-9a-f]*)$)[\w-]{1,63}", re.ASCII)

RuntimeName = Literal["auto", "native", "exllamav2", "exllama", "llamacpp", "ctransformers"]
Location = Annotated[str, Field(min_length=1), BeforeValidator(lambda v: os.fspath(v) if isinstance(v, Path) else v)]


class LoadOptions(Settings):
    model: Location | None = Field(
        default=None,
        description="A folder, a model file, a Hub id, or a tar or zip or its URL"
        " [default: COG_WEIGHTS, the one in weights/, or Qwen2.5-7B on a GPU and SmolLM2-135M on a CPU].",
    )
    loras: dict[str, Location] = Field(default={}, description="The folder that holds the adapters [default: loras].")
    runtime: RuntimeName = Field(
        default="auto", description="auto, native, exllamav2, exllama, llamacpp or ctransformers."
    )
    device: str = Field(default="auto", description="auto, cpu, cuda or cuda:N.")
    max_seq_len: int | None = Field(
        default=None, ge=2, le=2**24, description="Context length [default: the model's, or what fits]."
    )
    rope_scale: float | None = Field(
        default=None, ge=0.01, le=1e4, description="Linear RoPE scaling [default: the model's]."
    )
    rope_alpha: float | None = Field(default=None, ge=0.01, le=1e4, description="NTK RoPE scaling [default: 1].")
    max_batch: int = Field(default=32, ge=1, le=_MOST_ROWS, description="Requests decoded together.")
    cache_tokens: int | None = Field(
        default=None, ge=2, description="Size of the KV cache, shared by all requests [default: what fits]."
    )
    revision: str | None = Field(default=None, description="Branch, tag or commit of a Hub id [default: main].")
    model_file: str | None = Field(
        default=None, description="The weights to take, where there are several [default: the only ones]."
    )
    cache_dir: Location | None = Field(
        default=None, description="Where downloads are kept [default: ~/.cache/cogmill, and Hugging Face's cache]."
    )
    local_files_only: bool = Field(default=False, description="Use what is downloaded and never the network.")
    threads: int | None = Field(default=None, ge=1, le=1024, description="CPU threads [default: the usable cores].")
    gpu_layers: int | None = Field(
        default=None, ge=0, description="Layers on the GPU; the rest run on the CPU [default: all, if there is one]."
    )
    gpu_split: tuple[PositiveFloat, ...] | None = Field(
        default=None, description="GiB to use on each GPU, such as 20,23 [default: as few GPUs as the model needs]."
    )
    model_type: str | None = Field(
        default=None,
        description="The architecture of a GGML file (ctransformers) [default: from its header, config or name].",
    )
    speculation: Literal["auto", "off"] | int = Field(
        default="auto", description="auto drafts when that pays; off; a number always drafts up to so many tokens."
    )
    draft_model: Location | None = Field(
        default=None, description="A smaller model with the same tokenizer [default: draft from the request's text]."
    )
    skip_bad_loras: bool = Field(default=False, description="Serve on without an adapter that cannot be loaded.")
    lora_memory: int | None = Field(
        default=None, ge=0, description="MiB for adapters [default: those given at start, and one more of rank 64]."
    )
    lora_hosts: tuple[str, ...] = Field(
        default=("replicate.delivery", "huggingface.co", "hf.co"),
        description="The hosts from which a request may name an adapter, with commas between; empty allows none.",
    )
    cache_bits: Literal[8, 16] = Field(default=16, description="8 halves the KV cache.")
    share_prefixes: bool = Field(
        default=False, description="Let all callers share cached prefixes, whatever their cache_salt or user."
    )

    @property
    def verified_rows(self) -> int:
        """The most rows in a step that has drafts. `auto` takes no more than a full batch would."""
        if isinstance(self.speculation, int):
            return min(self.max_batch * (1 + self.speculation), _MOST_ROWS)
        return max(self.max_batch, 1 + MAX_DRAFTS) if self.speculation == "auto" else 0

    @field_validator("speculation", mode="before")
    @classmethod
    def _known_speculation(cls, value: Any) -> Any:
        text = "off" if value is False else str(value).strip().lower()  # YAML reads `off` as false
        if text not in ("auto", "off", *map(str, range(MAX_DRAFTS + 1))):
            raise ValueError(f"should be auto, off or a number up to {MAX_DRAFTS}")
        return int(text) or "off" if text.isdecimal() else text

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.draft_model is not None and self.speculation == "off":
            raise ValueError("draft_model has no effect with speculation='off'")
        return self

    @field_validator("loras", mode="before")
    @classmethod
    def _no_adapters(cls, loras: Any) -> Any:
        return {} if loras is None else loras

    @field_validator("lora_hosts", mode="before")
    @classmethod
    def _known_hosts(cls, hosts: Any) -> Any:
        entries = [hosts] if isinstance(hosts, str) else hosts
        if not isinstance(entries, list | tuple) or not all(isinstance(entry, str) for entry in entries):
            raise ValueError("should be text with commas between the hosts, or a list of them")
        names = {text: host_name(text) for entry in entries for text in entry.replace(",", " ").split()}
        for text, name in names.items():
            if name is None:
                raise ValueError(
                    f"{brief(text)} should be a bare host name or address, with no scheme, port, path or *; "
                    "a name covers its subdomains"
                )
        return tuple(dict.fromkeys(names.values()))

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,3})?", device):
            raise ValueError("should be auto, cpu, cuda or cuda:N")
        return device

    @field_validator("cache_bits", mode="before")
    @classmethod
    def _bits_text(cls, bits: Any) -> Any:
        return int(bits) if isinstance(bits, str) and bits.strip().isdecimal() else bits

    @field_validator("gpu_split", mode="before")
    @classmethod
    def _split_text(cls, split: Any) -> Any:
        return None if split == "auto" else split.split(",") if isinstance(split, str) else split


class LoadKeywords(TypedDict, total=False):
    """The fields of `LoadOptions` after `model`, as keywords, for editors and type checkers."""

    loras: Mapping[str, str | Path] | None
    runtime: RuntimeName
    device: str
    max_seq_len: int | None
    rope_scale: float | None
    rope_alpha: float | None
    max_batch: int
    cache_tokens: int | None
    revision: str | None
    model_file: str | None
    cache_dir: str | Path | None
    local_files_only: bool
    threads: int | None
    gpu_layers: int | None
    gpu_split: str | Sequence[float] | None
    model_type: str | None
    speculation: Literal["auto", "off"] | int
    draft_model: str | Path | None
    skip_bad_loras: bool
    lora_memory: int | None
    lora_hosts: str | Sequence[str]
    cache_bits: Literal[8, 16]
    share_prefixes: bool


def host_name(text: str) -> str | None:
    """The one spelling in which hosts are compared, or None if `text` is neither a name nor an address."""
    if not text.isascii() or "%" in text or len(text) > 254:
        return None
    try:
        address = IPv6Address(text[1:-1]) if text.startswith("[") and text.endswith("]") else ip_address(text)
    except ValueError:
        name = text.lower().removesuffix(".")
        return name if _HOST.fullmatch(name) else None
    return str(getattr(address, "ipv4_mapped", None) or address)


def default_model(device_type: str) -> str:
    return "Qwen/Qwen2.5-7B-Instruct-GPTQ-Int4" if device_type == "cuda" else "HuggingFaceTB/SmolLM2-135M-Instruct"


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "cogmill"


def variable(option: str) -> str:
    return f"COGMILL_{option.upper()}"


def options_from_environment(flags: Mapping[str, Any] | None = None, weights: str | None = None) -> dict[str, Any]:
    """`LLM`'s keywords for the commands and the container: flags, then variables, then what the folders hold.

    `weights` stands in for `COG_WEIGHTS`, so "" leaves that out.
    """
    values: dict[str, Any] = {name: os.environ.get(variable(name)) or None for name in LoadOptions.model_fields}
    values["lora_hosts"] = os.environ.get(variable("lora_hosts"))  # an empty one allows none
    values |= {name: value for name, value in (flags or {}).items() if value is not None}
    weights = os.environ.get("COG_WEIGHTS") if weights is None else weights
    values["model"] = values["model"] or weights or _only_model(Path(os.environ.get(PROJECT_VARIABLE, ""), "weights"))
    values["loras"] = _adapters(values["loras"])
    values["skip_bad_loras"] = True if values["skip_bad_loras"] is None else values["skip_bad_loras"]
    return {name: value for name, value in values.items() if value is not None}


def _entries(folder: Path) -> list[Path]:
    """What a folder holds, apart from its README and hidden files such as unfinished downloads."""
    found = sorted(folder.iterdir()) if folder.is_dir() else []
    return [path for path in found if not path.name.startswith(".") and path.suffix.lower() != ".md"]


def _only_model(folder: Path) -> str | None:
    if (folder / "config.json").exists():
        return str(folder)
    entries = _entries(folder)
    if len(entries) > 1:
        names = ", ".join(path.name for path in entries)
        raise InputError(f"{folder}/ holds several models ({names}): choose one with --model or COGMILL_MODEL", "model")
    return str(entries[0]) if entries else None


def _adapters(given: str | None) -> dict[str, str]:
    folder = Path(given or "loras").expanduser()
    if given and not folder.is_dir():
        raise InputError(f"loras={given!r} is not a folder", "loras")
    if (folder / "adapter_config.json").exists():
        return {folder.resolve().name: str(folder)}
    adapters: dict[str, str] = {}
    for path in _entries(folder):
        name = path.name if path.is_dir() else path.stem.removesuffix(".tar")
        if name in adapters:
            raise InputError(f"{adapters[name]} and {path} would both be the adapter {name!r}: rename one", "loras")
        adapters[name] = str(path)
    return adapters
