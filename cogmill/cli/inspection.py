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
from cogmill.errors import CogmillError, InputError, ModelError, printable
from cogmill.formats import ggml, gguf
from cogmill.formats.checkpoint import Checkpoint
from cogmill.formats.containers import open_checkpoint
from cogmill.formats.peft.adapter import Adapter
from cogmill.formats.quantizers import layout_of, title
from cogmill.formats.quantizers.settings import read_settings
from cogmill.formats.tensors import Tensors
from cogmill.kernels.backend import sizing_backend
from cogmill.model import memory
from cogmill.model.layers.rope import natural_length
from cogmill.model.placement import Place, Planner
from cogmill.options import LoadOptions, default_model
from cogmill.runtimes import choose
from cogmill.runtimes.native import open_draft
from cogmill.runtimes.outside import exllamav2_config
from cogmill.sources.locate import ModelFiles, base_of, locate_adapter, locate_model, on_hub
from cogmill.sources.signed_urls import shown
from cogmill.text.tokenizers.containers import open_tokenizer

AdapterCheck = Callable[[Path], int | None]  # raises, or may give the bytes that the adapter takes
_AMPLE = 2**50  # bytes, for a plan that no device's memory limits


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
    plans_for_cards = options.gpu_split and options.device in ("auto", "cuda", "cuda:0")  # which need not be there
    report, device = Report(), torch.device("cuda", 0) if plans_for_cards else hardware.pick_device(options.device)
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
        native = None
        if files.kind == "gguf" and report.facts.get("Runtime") != "native":
            check = _llamacpp(files, size, options, report)
        elif files.kind == "ggml":
            report.facts["Format"] = f"GGML, {ggml.model_type(files.weights[0], options.model_type)}"
            report.facts["Memory"] = f"{_size(size)} of weights, and the cache"
        elif files.kind != "gguf" and (reason := choose.left_to_exllamav2(files)):
            _exllamav2(files, size, reason, report)
        else:
            native = _Native(files, options, device, report, whole=not on_hub(name))
            check = native.check_adapter
        for adapter, where in options.loras.items():
            report.facts[f"Adapter {adapter}"] = "does not fit" if check else "checked only when the model loads"
            with report.noting_faults():
                path = locate_adapter(where, options)
                report.facts[f"Base of {adapter}"] = printable(shown(base_of(path) or "not named in its config"))
                if check:
                    taken = check(path)
                    report.facts[f"Adapter {adapter}"] = f"fits, {_size(taken)}" if taken else "fits"
        if native is not None and report.facts.get("Runtime") == "native":
            native.plan()
    report.faults = [fault.replace(scratch, name) for fault in report.faults]
    return report


class _Native:
    """Adds what the native runtime would make of a model to the report."""

    def __init__(
        self, files: ModelFiles, options: LoadOptions, device: torch.device, report: Report, *, whole: bool
    ) -> None:
        self._files, self._options, self._device, self._report = files, options, device, report
        self._checkpoint = checkpoint = open_checkpoint(files.folder, files.weights, headers_only=not whole)
        config, backend = checkpoint.config, sizing_backend(device, checkpoint.stored_dtype)
        self._natural = natural_length(config.rope.settings, options.rope_scale)
        self._context = options.max_seq_len or self._natural
        self._shares, self._adapters = [pack.outline_share(config, backend)], list[Adapter]()
        self._planner = Planner(checkpoint, None, self._adapters, options)
        self._whole = Place(device, range(config.layers), _AMPLE)
        stored = _gguf_title(checkpoint) if files.kind == "gguf" else title(checkpoint.layout, checkpoint.settings)
        report.facts |= {
            "Format": f"{stored}, {config.architecture.name}, {config.layers} layers",
            "Bits": f"{checkpoint.bits:.3g} for each weight of the projections",
            "Context": f"{self._context:,} tokens, {config.rope.settings.kind} RoPE",
        }
        if mixture := config.mixture:
            shared = ", and a shared one" if mixture.shared_inner else ""
            report.facts["Experts"] = f"{mixture.top_k} of {mixture.experts} for each token{shared}"
        if whole:
            checkpoint.check_indices()
        self._note_memory()
        self._tokenizer = open_tokenizer(files.folder, files.weights)
        report.facts["Chat template"] = "yes" if self._tokenizer.chat_template else "no"

    def check_adapter(self, path: Path) -> int:
        adapter, _ = read_adapter(path, self._checkpoint, self._tokenizer, self._files.folder, values=False)
        taken, limit = pack.bytes_of(adapter, self._shares), self._options.lora_memory
        if limit is not None and taken > limit * 2**20:
            raise InputError(f"{path} needs {_size(taken)}, which is more than lora_memory={limit}", "lora_memory")
        self._adapters.append(adapter)
        self._note_memory()
        return taken

    def plan(self) -> None:
        """Check the options as a load would. This machine's memory counts only if they ask for a placement."""
        options = self._options
        with tempfile.TemporaryDirectory() as scratch:
            if draft := open_draft(options, self._tokenizer, outline_in=Path(scratch)):
                self._planner = Planner(self._checkpoint, draft, self._adapters, options)
                self._note_memory()
            placed = bool(options.gpu_split) or options.gpu_layers is not None
            places = self._noted_places() if placed else [self._whole]
            rooms = [self._planner.room(place) for place in places]
        pool = pack.pool_bytes(self._adapters, self._shares, options)
        plan, _ = memory.with_pool(rooms, self._natural, options, *pool)
        context = plan.capacity().context
        if placed or context < self._context:
            self._report.facts["Context that fits"] = f"{context:,} tokens"

    def _noted_places(self) -> list[Place]:
        places = self._planner.places(self._device)
        for place in places:
            ends = "" if place.numbers.start else ", the embedding and the head"
            self._report.facts[str(place.device)] = f"{place}{ends}: {_size(self._planner.weights(place))} of weights"
        return places

    def _note_memory(self) -> None:
        options, device, parts = self._options, self._device, self._planner.parts(self._whole)
        caches, states = zip(*(memory.state_bytes(part, options, self._context, device) for part in parts), strict=True)
        working = sum(memory.working_bytes(part, options, device) for part in parts)
        pool = sum(pack.pool_bytes(self._adapters, self._shares, options))
        weights = self._planner.weights(self._whole)
        self._report.facts["Memory"] = _needs(weights, sum(caches), working, pool, sum(states))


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
