"""The default runtime: our own engine, in PyTorch and Triton."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

import torch

from cogmill import hardware
from cogmill.engine.job import Job
from cogmill.engine.readout import Readout
from cogmill.engine.scheduler import Step
from cogmill.errors import ModelError
from cogmill.formats.checkpoint import Checkpoint
from cogmill.formats.peft import Adapter
from cogmill.formats.sources.locate import ModelFiles
from cogmill.kernels.backend import backend_for
from cogmill.model import memory
from cogmill.model.loading import load_model
from cogmill.model.rope import Rope, natural_length, warn_if_unscaled
from cogmill.model.runner import ModelRunner
from cogmill.options import LoadOptions
from cogmill.progress import progress
from cogmill.runtimes.base import ServedModel
from cogmill.text.folder import has_tokenizer, load_tokenizer
from cogmill.text.tokenizer import Tokenizer


class NativeRuntime:
    served: Mapping[str | None, ServedModel]
    kernel_faults: Mapping[str, str] = {}

    def __init__(
        self, files: ModelFiles, loras: Mapping[str, Path], options: LoadOptions, device: torch.device
    ) -> None:
        checkpoint = Checkpoint(files.folder, files.weights)
        config, tokenizer = checkpoint.config, load_tokenizer(files.folder)
        adapters = [Adapter(path, checkpoint.shapes, config.norms()) for path in loras.values()]
        tokenizers = [adapter_tokenizer(adapter, tokenizer, config.vocabulary, files.folder) for adapter in adapters]
        backend = backend_for(device, checkpoint.stored_dtype)
        self._device, self._threads = device, options.threads or hardware.cpu_threads()
        torch.set_num_threads(self._threads)

        natural = natural_length(config.rope, options.rope_scale)
        on_device = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
        with on_device, torch.inference_mode(), progress(f"Loading {files.name}", config.layers) as advance:
            try:
                model = load_model(checkpoint, adapters, backend, advance)
                if backend.needs_check:
                    from cogmill.model.kernel_check import checked  # which needs Triton

                    backend, verdict = checked(model, backend, options.max_batch, hardware.cpu_threads())
                    self.kernel_faults = verdict.faults
                free = hardware.free_memory(device)
                self.capacity = memory.plan_capacity(config, natural, options, free, device, backend.dtype)
                context = self.capacity.context
                self._rope = Rope(config.rope, config.head_dim, context, options.rope_scale, options.rope_alpha, device)
                self._runner = ModelRunner(model, backend, self._rope, self.capacity)
            except torch.OutOfMemoryError:
                raise ModelError(
                    f"{files.folder} does not fit in the free memory of {device}. `cogmill inspect` tells what it "
                    "needs; runtime='exllamav2' can split a model over several GPUs"
                ) from None
        warn_if_unscaled(context, natural, scaled=bool(options.rope_scale or options.rope_alpha))

        self.runs_ahead = device.type == "cuda"
        self.description = f"{checkpoint.layout}, {checkpoint.bits:.3g} bits, on {device} with {backend.description}"
        self.served = {None: ServedModel(0, tokenizer, config.vocabulary)} | {
            name: ServedModel(n, own, adapter.vocabulary, adapter.digest(), scalable=n not in model.unscalable)
            for n, (name, adapter, own) in enumerate(zip(loras, adapters, tokenizers, strict=True), 1)
        }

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


def adapter_tokenizer(adapter: Adapter, base: Tokenizer, vocabulary: int, model_folder: Path) -> Tokenizer:
    """An adapter that trained new tokens comes with the tokenizer that knows them."""
    if adapter.saves_tokens and has_tokenizer(adapter.folder):
        own = load_tokenizer(adapter.folder, model_folder)
        own.chat_template = own.chat_template or base.chat_template
        return own
    if adapter.vocabulary > max(vocabulary, len(base.pieces)):
        raise ModelError(
            f"{adapter.folder} enlarges the vocabulary from {vocabulary} to {adapter.vocabulary} tokens, "
            "but holds no tokenizer that names them"
        )
    return base
