"""The choice of runtime, from what the files hold, and what each runtime refuses."""

import importlib
import importlib.util
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from cogmill import hardware
from cogmill.adapters.read import open_adapter
from cogmill.adapters.startup import StartupAdapters
from cogmill.errors import InputError, ModelError
from cogmill.formats import gguf
from cogmill.formats.config.architectures import architecture_of, native_architecture
from cogmill.formats.containers import open_checkpoint
from cogmill.formats.files import read_json
from cogmill.formats.quantizers import layout_of
from cogmill.formats.quantizers.settings import read_settings
from cogmill.formats.tensors import Tensors
from cogmill.kernels.backend import backend_for
from cogmill.options import LoadOptions
from cogmill.runtimes.base import Runtime
from cogmill.runtimes.outside import exllamav2_config
from cogmill.sources.locate import ModelFiles, locate_adapter
from cogmill.text.tokenizers.gguf_vocabulary import check_tokenizer

log = logging.getLogger(__name__)

_TRUE_OF_ALL = (("max_batch", 1), ("speculation", "off"), ("lora_memory", 0))
_ROPE = ("rope_scale", "rope_alpha")


@dataclass(frozen=True)
class _Entry:
    class_name: str
    reads: tuple[str, ...]
    takes: tuple[str, ...]  # of the options that only some runtimes have
    package: str = "torch"
    install: str = ""
    needs_cuda: bool = False


RUNTIMES = {
    "native": _Entry(
        "NativeRuntime", ("safetensors", "pickle", "gguf"),
        ("loras", "lora_memory", "threads", "cache_tokens", "cache_bits", "max_batch", "speculation", "draft_model",
         "gpu_split", "gpu_layers", *_ROPE),
    ),
    "llamacpp": _Entry(
        "LlamaCppRuntime", ("gguf",), ("loras", "threads", "gpu_layers", *_ROPE),
        "llama_cpp", "pip install llama-cpp-python",
    ),
    "ctransformers": _Entry(
        "CTransformersRuntime", ("ggml",), ("threads", "gpu_layers", "model_type"),
        "ctransformers", "pip install ctransformers==0.2.27",
    ),
    "exllamav2": _Entry(
        "ExLlamaV2Runtime", ("safetensors",), ("loras", "gpu_split", *_ROPE),
        "exllamav2", "pip install exllamav2==0.3.2 setuptools", needs_cuda=True,
    ),
    "exllama": _Entry(
        "ExLlamaRuntime", ("safetensors",), ("loras", "gpu_split", *_ROPE),
        "exllama", "pip install ninja setuptools && pip install --no-deps exllama==0.1.0", needs_cuda=True,
    ),
}  # fmt: skip


def choose(files: ModelFiles, options: LoadOptions, device: torch.device) -> str:
    """The runtime's name, once it is known to take these files and options. It need not be installed."""
    name = _automatic(files, options, device) if options.runtime == "auto" else options.runtime
    entry = RUNTIMES[name]
    if files.kind not in entry.reads:
        able = " or ".join(other for other in RUNTIMES if files.kind in RUNTIMES[other].reads)
        raise ModelError(f"{files.weights[0]} is a {files.kind} file, which runtime={name!r} cannot read; {able} can")
    if option := _untaken_option(name, options):
        able = ", ".join(other for other in RUNTIMES if option in RUNTIMES[other].takes)
        value = getattr(options, option)
        raise InputError(f"the {name} runtime does not take {option}={value!r}; these do: {able}", option)
    if entry.needs_cuda and device.type != "cuda":
        raise ModelError(f"the {name} runtime needs a CUDA device, and this one is {device}")
    return name


def _untaken_option(name: str, options: LoadOptions) -> str | None:
    """The first option that was set and that this runtime does not take."""
    for option in sorted({option for other in RUNTIMES.values() for option in other.takes} - set(RUNTIMES[name].takes)):
        value = getattr(options, option)
        if value != LoadOptions.model_fields[option].default and (option, value) not in _TRUE_OF_ALL:
            return option
    return None


def missing_library(name: str) -> str | None:
    entry = RUNTIMES[name]
    if importlib.util.find_spec(entry.package) is None:
        return (
            f"the {name} runtime is not installed. Run: {entry.install}. "
            "For a container, build the image that has every runtime, with `cog build -f cog.full.yaml`"
        )
    return None


def load(name: str, files: ModelFiles, loras: StartupAdapters, options: LoadOptions, device: torch.device) -> Runtime:
    if message := missing_library(name):
        raise ModelError(message)
    module = importlib.import_module(
        "cogmill.runtimes.native" if name == "native" else f"cogmill.runtimes.outside.{name}"
    )
    runtime: Runtime = getattr(module, RUNTIMES[name].class_name)(files, loras, options, device)
    return runtime


def left_to_exllamav2(files: ModelFiles) -> str | None:
    """Why the native runtime cannot load a model that exllamav2 may. None if it can, or if its refusal is final."""
    content = read_json(files.folder / "config.json")
    if native_architecture(content) is None:
        return f"the native runtime lacks {architecture_of(content)}"
    if not _suits_exllamav2(files):
        return None
    try:
        open_checkpoint(files.folder, files.weights)
    except ModelError as error:
        return str(error)
    return None


def _suits_exllamav2(files: ModelFiles) -> bool:
    try:
        exllamav2_config.rewritten(files.folder, read_settings(files.folder))
        return files.kind == "safetensors" and layout_of(Tensors(files.weights)) in ("exl2", "gptq", "plain")
    except ModelError:
        return False


def left_to_llamacpp(files: ModelFiles, header: gguf.GgufHeader, adapters: Sequence[Path] = ()) -> str | None:
    """Why the native runtime cannot read a GGUF model, or an adapter that llama.cpp may read. None if it can."""
    try:
        checkpoint = open_checkpoint(files.folder, files.weights, headers_only=True)
        check_tokenizer(header)
        for path in adapters:
            open_adapter(path, checkpoint)
    except ModelError as error:
        return str(error)
    return None


def _adapters_for_llamacpp(header: gguf.GgufHeader, options: LoadOptions) -> Iterator[Path]:
    for name in options.loras.values():
        try:
            gguf.check_adapter(path := locate_adapter(name, options), header)
        except ModelError:  # the runtime reports it, and may go on without it
            continue
        yield path


def _for_gguf(files: ModelFiles, options: LoadOptions, device: torch.device) -> str:
    """The native runtime where it can do all that was asked, and do it well, and llama.cpp otherwise."""
    if _untaken_option("native", options):
        return "llamacpp"
    obstacle = missing_library("llamacpp")
    if option := _untaken_option("llamacpp", options):
        obstacle = f"the llamacpp runtime does not take {option}={getattr(options, option)!r}"
    header = gguf.read_model(files.weights)
    adapters = list(_adapters_for_llamacpp(header, options))
    reason = left_to_llamacpp(files, header, adapters)
    if reason and obstacle:
        raise ModelError(f"{reason}. That leaves llama.cpp, but {obstacle}")
    if not reason and not obstacle and len(adapters) == len(options.loras):
        reason = _handicap(files, device)
    if not reason:
        return "native"
    log.info("Trying llama.cpp: %s", reason)
    return "llamacpp"


def _handicap(files: ModelFiles, device: torch.device) -> str | None:
    """Why the native runtime would run a model badly here. llama.cpp has its own kernels, and maps its file."""
    if (backend := backend_for(device)).description.startswith("plain PyTorch"):
        return f"the native runtime would run on {backend.description}"
    if device.type == "cpu" and sum(file.stat().st_size for file in files.weights) > hardware.free_memory(device):
        return "the weights are larger than the free memory"
    return None


def _automatic(files: ModelFiles, options: LoadOptions, device: torch.device) -> str:
    if files.kind == "ggml":
        return "ctransformers"
    if files.kind == "gguf":
        return _for_gguf(files, options, device)
    if device.type != "cuda":
        return "native"
    if reason := left_to_exllamav2(files):
        log.info("Trying exllamav2: %s", reason)
    return "exllamav2" if reason else "native"
