"""The default runtime: our own engine, in PyTorch and Triton."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

import torch

from cogmill import hardware
from cogmill.engine.job import Job
from cogmill.engine.readout import Readout
from cogmill.engine.residency import Residency
from cogmill.engine.scheduler import Drafter, Step
from cogmill.errors import InputError, ModelError, brief
from cogmill.formats.checkpoint import Checkpoint
from cogmill.formats.peft import Adapter
from cogmill.formats.sources.locate import ModelFiles, locate_model
from cogmill.kernels.backend import Backend, backend_for
from cogmill.model import memory, speculation
from cogmill.model.forward import Forward
from cogmill.model.loading import load_model, step_bytes
from cogmill.model.model import Model
from cogmill.model.rope import Rope, natural_length, warn_if_unscaled
from cogmill.model.runner import ModelRunner
from cogmill.options import LoadOptions
from cogmill.progress import progress
from cogmill.runtimes.base import ServedModel
from cogmill.runtimes.loras import Loras
from cogmill.runtimes.native_loras import NativeLoras, read_adapter
from cogmill.text.folder import load_tokenizer
from cogmill.text.tokenizer import Tokenizer


class NativeRuntime:
    served: Mapping[str | None, ServedModel]

    def __init__(self, files: ModelFiles, loras: Loras, options: LoadOptions, device: torch.device) -> None:
        checkpoint = Checkpoint(files.folder, files.weights)
        config, tokenizer = checkpoint.config, load_tokenizer(files.folder)
        adapters = loras.load(lambda path: read_adapter(path, checkpoint, tokenizer, files.folder))
        draft = _draft_checkpoint(options, tokenizer)
        self._device, self._threads = device, options.threads or hardware.cpu_threads()
        self.kernel_faults: Mapping[str, str] = {}
        torch.set_num_threads(self._threads)

        natural = natural_length(config.rope, options.rope_scale)
        given = [adapter for adapter, _ in adapters.values()]
        with hardware.current(device), torch.inference_mode(), _memory_errors(files.folder, options, device):
            model, backend = self._load(files.name, checkpoint, given, options)
            loaded = [(model, backend)]
            if draft is not None:  # which takes no adapters
                small, own = self._load("the draft model", draft, [], options.model_copy(update={"lora_memory": 0}))
                # Its steps draw with the main model's sampler, which may have given way to the reference.
                loaded.append((small, replace(own, capturable=own.capturable and backend.capturable)))
            shapes = [(each.config, own.dtype) for each, own in loaded]
            self._loras = NativeLoras(checkpoint, files.folder, tokenizer, model, backend)
            needed, reserve = self._loras.sizes(given, options)
            if (free := hardware.free_memory(device) - needed) < 0 and options.lora_memory:
                room = f"the weights leave {(free + needed) // 2**20:,} MiB free on {device}"
                raise InputError(f"lora_memory={options.lora_memory} does not fit: {room}", "lora_memory")
            reserve = min(reserve, memory.spare_bytes(shapes, natural, options, free, device))
            self.capacity = memory.plan_capacity(shapes, natural, options, free - reserve, device)
            served = self._loras.open(needed + reserve, list(adapters.values()))
            self.pool: Residency | None = self._loras.pool
            forward, *drafting = (self._forward(each, own, model.head.width, options) for each, own in loaded)
            self._runner = ModelRunner(forward, options.max_batch, options.verified_rows, *drafting)
            self.drafter: Drafter | None = speculation.drafter(self._runner, options, step_bytes(checkpoint, backend))
        warn_if_unscaled(self.capacity.context, natural, scaled=bool(options.rope_scale or options.rope_alpha))

        self._rope, self.runs_ahead = forward.rope, device.type == "cuda"
        self.description = f"{checkpoint.layout}, {checkpoint.bits:.3g} bits, on {device} with {backend.description}"
        self.served = {None: ServedModel(0, tokenizer, config.vocabulary), **dict(zip(adapters, served, strict=True))}
        checkpoint.close()

    def read_lora(self, path: Path) -> ServedModel:
        return self._loras.read(path)

    def forget_lora(self, served: ServedModel) -> None:
        self._loras.host.forget(served.digest)

    def prefix_kind(self, prompt_length: int) -> int | None:
        return self._rope.frequency_set(prompt_length)

    def bind_thread(self) -> None:
        torch.set_num_threads(self._threads)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)

    def launch(self, step: Step[Job]) -> Readout:
        return self._runner.launch(step)

    def close(self) -> None:
        del self._runner
        self._loras.pool.close()

    def _load(
        self, name: str, checkpoint: Checkpoint, adapters: list[Adapter], options: LoadOptions
    ) -> tuple[Model, Backend]:
        backend = backend_for(self._device, checkpoint.stored_dtype)
        with progress(f"Loading {name}", checkpoint.config.layers) as advance:
            model = load_model(checkpoint, adapters, backend, advance)
        if backend.needs_check:
            from cogmill.model.kernel_check import checked  # which needs Triton

            backend, verdict = checked(model, backend, options, hardware.cpu_threads())
            self.kernel_faults = {**self.kernel_faults, **verdict.faults}
        return model, backend

    def _forward(self, model: Model, backend: Backend, tokens: int, options: LoadOptions) -> Forward:
        config, context = model.config, self.capacity.context
        rope = Rope(config.rope, config.rotary_dim, context, options.rope_scale, options.rope_alpha, self._device)
        rows = max(options.max_batch, options.verified_rows)
        return Forward(model, backend, rope, self.capacity, rows, tokens, options.cache_bits, self._loras.pool)


def _draft_checkpoint(options: LoadOptions, tokenizer: Tokenizer) -> Checkpoint | None:
    if options.draft_model is None:
        return None
    files = locate_model(options.draft_model, options.model_copy(update={"revision": None, "model_file": None}))
    if files.kind not in ("safetensors", "pickle"):
        raise ModelError(f"draft_model={files.name!r} is a {files.kind} file, which the native runtime cannot read")
    pairs = zip_longest(tokenizer.pieces, load_tokenizer(files.folder).pieces, fillvalue=b"")
    if unlike := next(((n, ours, theirs) for n, (ours, theirs) in enumerate(pairs) if ours != theirs), None):
        token, ours, theirs = unlike
        raise ModelError(
            f"draft_model={files.name!r} has another tokenizer: its token {token} is {brief(theirs)}, "
            f"and the model's is {brief(ours)}"
        )
    return Checkpoint(files.folder, files.weights)


@contextlib.contextmanager
def _memory_errors(folder: Path, options: LoadOptions, device: torch.device) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        cache = f" with cache_tokens={options.cache_tokens}" if options.cache_tokens else ""
        raise ModelError(
            f"{folder} does not fit in the free memory of {device}{cache}. `cogmill inspect` tells what it needs; "
            "runtime='exllamav2' can split a model over several GPUs"
        ) from None
