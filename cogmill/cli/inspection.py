"""The work of `cogmill inspect`, which reads only headers."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

from cogmill import hardware
from cogmill.adapters import pack
from cogmill.adapters.read import read_adapter
from cogmill.errors import CogmillError, InputError, ModelError
from cogmill.formats import ggml, gguf
from cogmill.formats.checkpoint import Checkpoint
from cogmill.formats.containers import open_checkpoint
from cogmill.formats.peft import Adapter
from cogmill.formats.quantizers import layout_of, title
from cogmill.formats.quantizers.settings import read_settings
from cogmill.formats.tensors import Tensors
from cogmill.kernels.backend import backend_for
from cogmill.kernels.layout import padded
from cogmill.model import memory
from cogmill.model.loading import weight_bytes
from cogmill.model.rope import natural_length
from cogmill.options import LoadOptions, default_model
from cogmill.runtimes import choose
from cogmill.runtimes.outside import exllamav2_config
from cogmill.sources.locate import ModelFiles, locate_adapter, locate_model, on_hub
from cogmill.text.tokenizers.containers import open_tokenizer

AdapterCheck = Callable[[Path], int | None]  # raises, or may give the bytes that the adapter takes


@dataclass
class Report:
    facts: dict[str, str] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)

    @contextmanager
    def noting_faults(self) -> Iterator[None]:
        try:
            yield
        except CogmillError as error:
            self.faults.append(str(error))


def run(options: LoadOptions) -> Report:
    report, device = Report(), hardware.pick_device(options.device)
    name = report.facts["Model"] = options.model or default_model(device.type)
    with tempfile.TemporaryDirectory() as scratch, report.noting_faults():
        files = locate_model(name, options, outline_in=Path(scratch))
        size = sum(file.stat().st_size for file in files.weights)
        report.facts["Files"] = f"{', '.join(file.name for file in files.weights)} ({_size(size)})"
        with report.noting_faults():
            runtime = report.facts["Runtime"] = choose.choose(files, options, device)
            if message := choose.missing_library(runtime):
                raise ModelError(message)

        check: AdapterCheck | None = None
        if files.kind == "gguf" and report.facts.get("Runtime") != "native":
            check = _llamacpp(files, size, options, report)
        elif files.kind == "ggml":
            report.facts["Format"] = f"GGML, {ggml.model_type(files.weights[0], options.model_type)}"
            report.facts["Memory"] = f"{_size(size)} of weights, and the cache"
        elif files.kind != "gguf" and (reason := choose.left_to_exllamav2(files)):
            _exllamav2(files, size, reason, report)
        else:
            check = _native(files, options, device, report, whole=not on_hub(name))
        for adapter, where in options.loras.items():
            report.facts[f"Adapter {adapter}"] = "does not fit" if check else "checked only when the model loads"
            with report.noting_faults():
                if check:
                    taken = check(locate_adapter(where, options))
                    report.facts[f"Adapter {adapter}"] = f"fits, {_size(taken)}" if taken else "fits"
    report.faults = [fault.replace(scratch, name) for fault in report.faults]
    return report


def _native(
    files: ModelFiles, options: LoadOptions, device: torch.device, report: Report, *, whole: bool
) -> AdapterCheck:
    checkpoint = open_checkpoint(files.folder, files.weights, headers_only=not whole)
    config, backend = checkpoint.config, backend_for(device, checkpoint.stored_dtype)
    context = options.max_seq_len or natural_length(config.rope.settings, options.rope_scale)
    stored = _gguf_title(checkpoint) if files.kind == "gguf" else title(checkpoint.layout, checkpoint.settings)
    report.facts |= {
        "Format": f"{stored}, {config.architecture.name}, {config.layers} layers",
        "Bits": f"{checkpoint.bits:.3g} for each weight of the projections",
        "Context": f"{context:,} tokens, {config.rope.settings.kind} RoPE",
    }
    if mixture := config.mixture:
        shared = ", and a shared one" if mixture.shared_inner else ""
        report.facts["Experts"] = f"{mixture.top_k} of {mixture.experts} for each token{shared}"
    if whole:
        checkpoint.check_indices()
    weights, working = weight_bytes(checkpoint, backend), memory.working_bytes(config, options, device)
    (cache, states), fitting = memory.state_bytes(config, backend.dtype, options, context, device), list[Adapter]()
    multiple = backend.layout.column_multiple
    shapes = {module: (inputs, padded(outputs, multiple)) for module, (inputs, outputs) in config.matrices().items()}

    def note_memory() -> None:
        pool = sum(pack.pool_bytes(fitting, shapes, backend, options))
        report.facts["Memory"] = _needs(weights, cache, working, pool, states)

    def check(path: Path) -> int:
        adapter, _ = read_adapter(path, checkpoint, tokenizer, files.folder, values=False)
        taken, limit = pack.bytes_of(adapter, shapes, backend), options.lora_memory
        if limit is not None and taken > limit * 2**20:
            raise InputError(f"{path} needs {_size(taken)}, which is more than lora_memory={limit}", "lora_memory")
        fitting.append(adapter)
        note_memory()
        return taken

    note_memory()
    tokenizer = open_tokenizer(files.folder, files.weights)
    report.facts["Chat template"] = "yes" if tokenizer.chat_template else "no"
    return check


def _exllamav2(files: ModelFiles, size: int, reason: str, report: Report) -> None:
    layout, settings = layout_of(Tensors(files.weights)), read_settings(files.folder)
    config, text = exllamav2_config.rewritten(files.folder, settings)
    report.facts |= {
        "Format": f"{title(layout, settings)}, {config['architectures'][0]}",
        "Bits": str((text.get("quantization_config") or {}).get("bits", "not declared")),
        "Context": f"{text.get('max_position_embeddings', 'undeclared')} tokens",
        "Memory": f"{_size(size)} of weights, and the cache",
        "Not native": reason,
    }
    if report.facts.get("Runtime") == "native":
        report.facts["Runtime"] = "exllamav2"
        raise ModelError(f"{reason}. That leaves the exllamav2 runtime, which needs CUDA")


def _gguf_title(checkpoint: Checkpoint) -> str:
    """With its matrices' types, the commonest first."""
    weights = Counter[str]()
    for module, outline in checkpoint.outlines.items():
        weights[checkpoint.tensors[f"{module}.weight"].dtype] += outline.inputs * outline.outputs
    return f"GGUF ({', '.join(kind for kind, _ in weights.most_common())})"


def _llamacpp(files: ModelFiles, size: int, options: LoadOptions, report: Report) -> AdapterCheck:
    header = gguf.read_model(files.weights)
    context = options.max_seq_len or int((header.number("context_length") or 0) * (options.rope_scale or 1))
    report.facts |= {
        "Format": f"GGUF, {header.architecture}, {header.number('block_count')} layers",
        "Bits": f"{8 * size / max(header.weights, 1):.3g} for each weight",
        "Context": f"{context:,} tokens",
        "Memory": _needs(size, header.bytes_per_token * context),
        "Chat template": "yes" if header.chat_template else "no",
    }
    if reason := choose.left_to_llamacpp(files, header):
        report.facts["Not native"] = reason
    return lambda path: gguf.check_adapter(path, header)


def _needs(weights: int, cache: int, working: int = 0, pool: int = 0, states: int = 0) -> str:
    parts = {
        "weights": weights,
        "cache for one full context": cache,
        "states and snapshots": states,
        "adapters": pool,
        "working room": working,
    }
    return f"about {_size(sum(parts.values()))}: " + ", ".join(
        f"{_size(n)} of {what}" for what, n in parts.items() if n
    )


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
