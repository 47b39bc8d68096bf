"""The default runtime: our own engine, in PyTorch and Triton."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch

from cogmill import hardware
from cogmill.adapters.loader import AdapterLoader
from cogmill.adapters.pack import pool_bytes, shapes_of
from cogmill.adapters.pool import Lora
from cogmill.adapters.read import read_adapter
from cogmill.adapters.served import ServedModel
from cogmill.adapters.startup import StartupAdapters
from cogmill.engine.adapter_slots import AdapterSlots
from cogmill.engine.job import Job
from cogmill.engine.readout import Readout
from cogmill.engine.sampler import Sampler
from cogmill.engine.scheduler import Capacity, Drafter, Step
from cogmill.errors import InputError, ModelError, brief
from cogmill.formats.checkpoint import Checkpoint
from cogmill.formats.containers import open_checkpoint
from cogmill.formats.peft import Adapter
from cogmill.kernels.backend import Backend, backend_for
from cogmill.kernels.comparison import Verdict
from cogmill.kernels.tuning import UNTUNED
from cogmill.kernels.variants import retuned
from cogmill.model import memory, speculation, tuner, tunings
from cogmill.model.checks import probe, steps, verdicts
from cogmill.model.forward import Forward
from cogmill.model.loading import load_model, step_bytes
from cogmill.model.model import Model
from cogmill.model.rope import Rope, natural_length, warn_if_unscaled
from cogmill.model.rows import made_up_prompt
from cogmill.model.runner import ModelRunner
from cogmill.options import LoadOptions
from cogmill.progress import progress
from cogmill.sources.locate import ModelFiles, locate_model
from cogmill.text.tokenizers.base import Tokenizer
from cogmill.text.tokenizers.containers import open_tokenizer


class NativeRuntime:
    served: dict[str | None, ServedModel]

    def __init__(self, files: ModelFiles, loras: StartupAdapters, options: LoadOptions, device: torch.device) -> None:
        checkpoint = open_checkpoint(files.folder, files.weights)
        config, tokenizer = checkpoint.config, open_tokenizer(files.folder, files.weights)
        adapters = loras.load(lambda path: read_adapter(path, checkpoint, tokenizer, files.folder))
        draft = _draft_checkpoint(options, tokenizer)
        self._device, self._threads = device, options.threads or hardware.cpu_threads()
        self.kernel_faults: dict[str, str] = {}
        torch.set_num_threads(self._threads)

        natural = natural_length(config.rope.settings, options.rope_scale)
        given = [adapter for adapter, _ in adapters.values()]
        with hardware.current(device), torch.inference_mode(), _memory_errors(files.folder, options, device):
            drafts = memory.most_drafts([config] if draft is None else [config, draft.config], options)
            model, backend = self._load(files.name, checkpoint, given, options, drafts)
            loaded = [(model, backend)]
            if draft is not None:
                without_adapters = options.model_copy(update={"lora_memory": 0})
                loaded.append(self._load("the draft model", draft, [], without_adapters, drafts))
            shapes = [(each.config, own.dtype) for each, own in loaded]
            needed, reserve = pool_bytes(given, shapes_of(model.targets), backend, options)
            if (free := hardware.free_memory(device) - needed) < 0 and options.lora_memory:
                room = f"the weights leave {(free + needed) // 2**20:,} MiB free on {device}"
                raise InputError(f"lora_memory={options.lora_memory} does not fit: {room}", "lora_memory")
            reserve = min(reserve, memory.MemoryPlan(shapes, natural, options, free, device).spare_bytes())
            plan = memory.MemoryPlan(shapes, natural, options, free - reserve, device)
            self.capacity = plan.capacity()
            self._loras = AdapterLoader(
                checkpoint, files.folder, tokenizer, backend, model.targets, model.sites, needed + reserve, given
            )
            self.served = {None: ServedModel(tokenizer, config.vocabulary)}
            for n, (name, its_files) in enumerate(loras.files.items(), 1):
                index, own_head = n if n in model.unscalable else 0, n in model.head.replaced_by
                self.served[name] = self._loras.add_at_start(its_files, *adapters[name], index, own_head=own_head)
            self.loader: AdapterLoader | None = self._loras
            self.pool: AdapterSlots | None = self._loras.pool
            forward = self._forward(model, backend, self.capacity, model.head.width, options)
            keeping_all = replace(self.capacity, window=None)  # a draft model may lag behind a window
            drafting = [self._forward(*each, keeping_all, model.head.width, options) for each in loaded[1:]]
            if backend.dequantize is not None:
                spare = plan.bytes_for_dense_weights(self.capacity)
                for linear in model.linears:
                    spare = linear.keep_dense(backend.dequantize, spare)
            sampler = Sampler(backend, options.max_batch + 1, model.head.width)
            self._start(ModelRunner(forward, sampler, options.verified_rows, *drafting), checkpoint, options)
        warn_if_unscaled(self.capacity.context, natural, scaled=bool(options.rope_scale or options.rope_alpha))

        self._rope, self.runs_ahead = forward.rope, device.type == "cuda"
        self.description = f"{checkpoint.layout}, {checkpoint.bits:.3g} bits, on {device} with {backend.description}"
        if self._steps.replays_decode:
            self.description += ", in CUDA graphs"
        if backend.replaced:
            self.description += f", but plain PyTorch for {', '.join(sorted(backend.replaced))}"
        self._tuning_file = tunings.path_for(checkpoint, backend, options.cache_bits) if backend.rebuild else None
        checkpoint.close()

    def prefix_kind(self, prompt_length: int) -> int | None:
        return self._rope.frequency_set(prompt_length)

    def bind_thread(self) -> None:
        torch.set_num_threads(self._threads)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)

    def launch(self, step: Step[Job]) -> Readout:
        loras = [piece.sequence.lora for piece in step.pieces if isinstance(piece.sequence.lora, Lora)]
        kinds = self._steps.kinds_for(loras, check=self.runner.forward.backend.needs_check)
        if loras:  # whose graphs may just have failed
            self._report(Verdict(self._steps.verdict.faults))
        return self.runner.launch(step, kinds)

    @property
    def runner(self) -> ModelRunner:
        return self._steps.runner

    def tune(self, clock: Callable[[], float] = time.perf_counter) -> tuner.Outcome | None:
        """Find and keep the best launch settings, if the kernels have any. It overwrites the KV cache."""
        if self._tuning_file is None:
            return None
        from cogmill.model.testbed import ModelTestbed  # which needs Triton

        deadline, start = clock() + tuner.SECONDS, verdicts.weakened(UNTUNED, self.kernel_faults)
        with hardware.current(self._device), torch.inference_mode():
            lora = next(iter(self._resident_loras()), None)
            testbed = ModelTestbed(self.runner.retuned(start), lora, hardware.cpu_threads(), clock)
            outcome = tuner.search(testbed, testbed.trials(), start, clock, deadline)
        tunings.write(self._tuning_file, outcome.tuning)
        return outcome

    def close(self) -> None:
        del self._steps
        self._loras.close()

    def _load(
        self, name: str, checkpoint: Checkpoint, adapters: list[Adapter], options: LoadOptions, drafts: int
    ) -> tuple[Model, Backend]:
        backend = backend_for(self._device, checkpoint.stored_dtype)
        with progress(f"Loading {name}", checkpoint.config.layers) as advance:
            model = load_model(checkpoint, adapters, backend, advance)
        if backend.rebuild is not None:
            backend = retuned(backend, tunings.read(tunings.path_for(checkpoint, backend, options.cache_bits)))
        if backend.needs_check:
            from cogmill.model.checks.kernels import checked  # which needs Triton

            backend, verdict = checked(model, backend, options, drafts, hardware.cpu_threads())
            self._report(verdict)
        return model, backend

    def _start(self, runner: ModelRunner, checkpoint: Checkpoint, options: LoadOptions) -> None:
        """Record and check the steps, and time them for the drafter."""
        backend, loras = runner.forward.backend, self._resident_loras()
        configs = [runner.forward.model.config, runner.draft_model and runner.draft_model.forward.model.config]
        facts = configs, checkpoint.outlines, self.capacity.max_batch, self.capacity.drafts, options.cache_bits
        self._steps, verdict = steps.started(runner, loras, facts)
        self.drafter: Drafter | None = None

        def make_drafter() -> None:
            self.drafter = speculation.drafter(self.runner, options, step_bytes(checkpoint, backend))

        self._steps.attempt("drafts", make_drafter)
        self._report(verdict | Verdict(self._steps.verdict.faults))
        if backend.capturable:  # so that no request waits for the kernels of a long prompt to load
            prompt = made_up_prompt(probe.LONG_PROMPT, checkpoint.config.vocabulary)
            for kinds in {None, *(lora.kinds for lora in loras)}:
                self.runner.prefill(*prompt, kinds)

    def _resident_loras(self) -> list[Lora]:
        return [lora for lora in self._loras.pool.occupied if isinstance(lora, Lora)]

    def _report(self, verdict: Verdict) -> None:
        new = {name: fault for name, fault in verdict.faults.items() if name not in self.kernel_faults}
        self.kernel_faults.update(new)
        verdicts.warn(new, verdict.unsteady)

    def _forward(
        self, model: Model, backend: Backend, capacity: Capacity, tokens: int, options: LoadOptions
    ) -> Forward:
        rope = Rope(*model.config.rope, capacity.context, options.rope_scale, options.rope_alpha, self._device)
        rows = max(options.max_batch, options.verified_rows)
        return Forward(model, backend, rope, capacity, rows, tokens, options.cache_bits, self._loras.pool)


def _draft_checkpoint(options: LoadOptions, tokenizer: Tokenizer) -> Checkpoint | None:
    if options.draft_model is None:
        return None
    files = locate_model(options.draft_model, options.model_copy(update={"revision": None, "model_file": None}))
    if files.kind == "ggml":
        raise ModelError(f"draft_model={files.name!r} is a {files.kind} file, which the native runtime cannot read")
    # Either may have added tokens at the end. The draft model never proposes one that it or the model lacks.
    pairs = zip(tokenizer.pieces, open_tokenizer(files.folder, files.weights).pieces, strict=False)
    if unlike := next(((n, ours, theirs) for n, (ours, theirs) in enumerate(pairs) if ours != theirs), None):
        token, ours, theirs = unlike
        raise ModelError(
            f"draft_model={files.name!r} has another tokenizer: its token {token} is {brief(theirs)}, "
            f"and the model's is {brief(ours)}"
        )
    return open_checkpoint(files.folder, files.weights)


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
