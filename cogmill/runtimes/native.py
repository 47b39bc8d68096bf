"""The default runtime: our own engine, in PyTorch and Triton."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch

from cogmill import hardware
from cogmill.adapters.loader import AdapterLoader
from cogmill.adapters.pack import Share, pool_bytes, shapes_of
from cogmill.adapters.pool import Lora
from cogmill.adapters.read import read_adapter
from cogmill.adapters.served import ServedModel
from cogmill.adapters.startup import StartupAdapters
from cogmill.engine.adapter_slots import AdapterSlots
from cogmill.engine.job import Job
from cogmill.engine.readout import Readout
from cogmill.engine.sampler import Sampler
from cogmill.engine.scheduler import Capacity, Drafter, Step
from cogmill.errors import ModelError, brief
from cogmill.formats.checkpoint import Checkpoint
from cogmill.formats.containers import open_checkpoint
from cogmill.formats.peft.adapter import Adapter
from cogmill.kernels.backend import Backend, backend_for
from cogmill.kernels.card import card_of
from cogmill.kernels.comparison import Verdict
from cogmill.kernels.tuning import UNTUNED
from cogmill.kernels.variants import retuned
from cogmill.model import memory, placement, speculation
from cogmill.model.checks import probe, steps, verdicts
from cogmill.model.forward import Forward
from cogmill.model.layers.rope import Rope, natural_length, warn_if_unscaled
from cogmill.model.loading import load_stage, step_bytes
from cogmill.model.placement import Place
from cogmill.model.rows import made_up_prompt
from cogmill.model.runner import ModelRunner
from cogmill.model.stage import Stage
from cogmill.model.stage_forward import StageForward
from cogmill.model.tuning import tuner, tunings
from cogmill.options import LoadOptions
from cogmill.progress import progress
from cogmill.sources.locate import ModelFiles, locate_model
from cogmill.text.tokenizers.base import Tokenizer
from cogmill.text.tokenizers.containers import open_tokenizer


class _Loaded(NamedTuple):
    stage: Stage
    backend: Backend


class NativeRuntime:
    served: dict[str | None, ServedModel]

    def __init__(self, files: ModelFiles, loras: StartupAdapters, options: LoadOptions, device: torch.device) -> None:
        checkpoint = open_checkpoint(files.folder, files.weights)
        config, tokenizer = checkpoint.config, open_tokenizer(files.folder, files.weights)
        adapters = loras.load(lambda path: read_adapter(path, checkpoint, tokenizer, files.folder))
        given, draft = [adapter for adapter, _ in adapters.values()], open_draft(options, tokenizer)
        self._threads = options.threads or hardware.cpu_threads()
        self.kernel_faults: dict[str, str] = {}
        torch.set_num_threads(self._threads)

        placement.check_cards(options, device)
        planner = placement.Planner(checkpoint, draft, given, options)
        places = planner.places(device)
        self._device, natural = places[0].device, natural_length(config.rope.settings, options.rope_scale)
        with hardware.current(self._device), torch.inference_mode(), _memory_errors(files.folder, options, places):
            drafts = memory.most_drafts([config] if draft is None else [config, draft.config], options)
            stages, drafting = self._load(files.name, checkpoint, places, given, options, drafts), []
            if draft is not None:
                whole, bare = Place(self._device, range(draft.config.layers)), {"lora_memory": 0}
                drafting = self._load("the draft model", draft, [whole], [], options.model_copy(update=bare), drafts)
            rooms = [
                _room(planner, place, [stage] if place.numbers.start else [stage, *drafting])
                for place, stage in zip(places, stages, strict=True)
            ]
            shares, targets = _shares(stages), [stage.targets for stage, _ in stages]
            plan, pool_size = memory.with_pool(rooms, natural, options, *pool_bytes(given, shares, options))
            self.capacity = plan.capacity()
            plan.warn_if_short(self.capacity)

            self._loras = AdapterLoader(checkpoint, files.folder, tokenizer, shares, targets, pool_size, given)
            self.served = {None: ServedModel(tokenizer, config.vocabulary)}
            head, unscalable = stages[0].stage.head, {n for stage, _ in stages for n in stage.unscalable}
            for n, (name, its_files) in enumerate(loras.files.items(), 1):
                index, own_head = n if n in unscalable else 0, n in head.replaced_by
                self.served[name] = self._loras.add_at_start(its_files, *adapters[name], index, own_head=own_head)
            self.loader: AdapterLoader | None = self._loras
            self.pool: AdapterSlots | None = self._loras.pool

            forward = self._forward(stages, self.capacity, head.width, options)
            keeping_all = replace(self.capacity, window=None)  # a draft model may lag behind a window
            draft_forward = self._forward(drafting, keeping_all, head.width, options) if drafting else None
            for n, (stage, backend) in enumerate(stages):
                _keep_dense(stage, backend, plan.bytes_for_dense_weights(self.capacity, n))
            sampler = Sampler(forward.backend, options.max_batch + 1, head.width)
            self._start(ModelRunner(forward, sampler, options.verified_rows, draft_forward), checkpoint, options)
        warn_if_unscaled(self.capacity.context, natural, scaled=bool(options.rope_scale or options.rope_alpha))

        self._rope, self.runs_ahead = forward.rope, all(place.device.type == "cuda" for place in places)
        where = [self._described(own.backend) for own in stages]
        if len(places) > 1:
            where = [f"{place} {text}" for place, text in zip(places, where, strict=True)]
        self.description = f"{checkpoint.layout}, {checkpoint.bits:.3g} bits, {'; '.join(where)}"
        self._tuning_file = _tuning_file(checkpoint, [own.backend for own in stages], options)
        checkpoint.close()

    def prefix_kind(self, prompt_length: int) -> int | None:
        return self._rope.frequency_set(prompt_length)

    def bind_thread(self) -> None:
        # At a thread's first use, PyTorch gives it the count that any thread has set last. So that use must come first.
        torch.get_num_threads()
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
        from cogmill.model.tuning.testbed import ModelTestbed  # which needs Triton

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
        self,
        name: str,
        checkpoint: Checkpoint,
        places: Sequence[Place],
        adapters: list[Adapter],
        options: LoadOptions,
        drafts: int,
    ) -> list[_Loaded]:
        """Each card gets its own check, and all end with the launch settings that none of them fails under."""
        backends, stages = [backend_for(place.device, checkpoint.stored_dtype) for place in places], []
        with progress(f"Loading {name}", checkpoint.config.layers) as advance:
            for place, backend in zip(places, backends, strict=True):
                with hardware.current(place.device):
                    stages.append(load_stage(checkpoint, adapters, backend, place.numbers, advance))
        tuning = tunings.read(file) if (file := _tuning_file(checkpoint, backends, options)) else UNTUNED
        for n, (stage, backend) in enumerate(zip(stages, backends, strict=True)):
            if backend.needs_check:
                from cogmill.model.checks.kernels import checked  # which needs Triton

                with hardware.current(backend.device):
                    backends[n], verdict = checked(stage, retuned(backend, tuning), options, drafts)
                self._report(verdict.on(backend.device) if len(stages) > 1 else verdict)
                tuning = backends[n].tuning
        return [_Loaded(stage, retuned(backend, tuning)) for stage, backend in zip(stages, backends, strict=True)]

    def _start(self, runner: ModelRunner, checkpoint: Checkpoint, options: LoadOptions) -> None:
        """Record and check the steps, and time them for the drafter."""
        backend, loras = runner.forward.backend, self._resident_loras()
        configs = [runner.forward.config, runner.draft_model and runner.draft_model.forward.config]
        split = [(own.stage.numbers, card_of(own.backend.device)) for own in runner.forward.stages[1:]]
        facts = configs, split, checkpoint.outlines, self.capacity.max_batch, self.capacity.drafts, options.cache_bits
        self._steps, verdict = steps.started(runner, loras, facts)
        self.drafter: Drafter | None = None

        def make_drafter() -> None:
            self.drafter = speculation.drafter(self.runner, options, step_bytes(checkpoint, backend))

        self._steps.attempt("drafts", make_drafter)
        self._report(verdict | Verdict(self._steps.verdict.faults))
        if backend.capturable:  # so that no request waits for the kernels of a long prompt to load
            prompt = made_up_prompt(probe.LONG_PROMPT, checkpoint.config.vocabulary)
            for kinds in {None, *(lora.kinds for lora in loras)}:
                self.runner.on_cards().prefill(*prompt, kinds)

    def _resident_loras(self) -> list[Lora]:
        return [lora for lora in self._loras.pool.occupied if isinstance(lora, Lora)]

    def _report(self, verdict: Verdict) -> None:
        new = {name: fault for name, fault in verdict.faults.items() if name not in self.kernel_faults}
        self.kernel_faults.update(new)
        verdicts.warn(new, verdict.unsteady)

    def _forward(self, stages: Sequence[_Loaded], capacity: Capacity, tokens: int, options: LoadOptions) -> Forward:
        """`tokens` is the size of the main model's vocabulary."""
        rows, lacks = max(options.max_batch, options.verified_rows), tokens > stages[0].stage.head.width
        made = []
        for (stage, backend), share in zip(stages, self._loras.pool.shares, strict=False):
            rope = Rope(*stage.config.rope, capacity.context, options.rope_scale, options.rope_alpha, backend.device)
            made.append(
                StageForward(stage, backend, rope, capacity, rows, options.cache_bits, share, lacks_tokens=lacks)
            )
        cards = [own for own in made if own.backend.device.type == "cuda"]
        for sender, receiver in pairwise([*cards, *cards[:1]]):
            if sender is not receiver and not receiver.inbox.check(sender.backend.device):
                fault = f"a copy from {sender.backend.device} to {receiver.backend.device} did not arrive"
                self._report(Verdict(wrong={"peer_copies": fault}))
        return Forward(made)

    def _described(self, backend: Backend) -> str:
        text = f"on {backend.device} with {backend.description}"
        if backend.capturable and self._steps.replays_decode:
            text += ", in CUDA graphs"
        if backend.replaced:
            text += f", but plain PyTorch for {', '.join(sorted(backend.replaced))}"
        return text


def _room(planner: placement.Planner, place: Place, there: Sequence[_Loaded]) -> memory.Room:
    free = hardware.free_memory(place.device)
    if place.limit is not None:
        free = min(free, place.limit - planner.weights(place))
    return memory.Room(place.device, free, [memory.Part(own.config, on.dtype, own.numbers) for own, on in there])


def _shares(stages: Sequence[_Loaded]) -> list[Share]:
    common = math.gcd(*(len(stage.numbers) for stage, _ in stages))
    return [Share(shapes_of(stage.targets), backend, len(stage.numbers) // common) for stage, backend in stages]


def _keep_dense(stage: Stage, backend: Backend, spare: int) -> None:
    if backend.dequantize is not None:
        with hardware.current(backend.device):
            for linear in stage.linears:
                spare = linear.keep_dense(backend.dequantize, spare)


def _tuning_file(checkpoint: Checkpoint, backends: Sequence[Backend], options: LoadOptions) -> Path | None:
    """All stages launch with one set of settings, so cards of different kinds take the defaults."""
    files = {tunings.path_for(checkpoint, own, options.cache_bits) for own in backends if own.rebuild is not None}
    return files.pop() if len(files) == 1 else None


def open_draft(options: LoadOptions, tokenizer: Tokenizer, outline_in: Path | None = None) -> Checkpoint | None:
    """The draft model, if there is one. With `outline_in`, only its headers are fetched, into that folder."""
    if options.draft_model is None:
        return None
    its_options = options.model_copy(update={"revision": None, "model_file": None})
    files = locate_model(options.draft_model, its_options, outline_in=outline_in)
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
    return open_checkpoint(files.folder, files.weights, headers_only=outline_in is not None)


@contextlib.contextmanager
def _memory_errors(folder: Path, options: LoadOptions, places: Sequence[Place]) -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        cache = f" with cache_tokens={options.cache_tokens}" if options.cache_tokens else ""
        devices = " and ".join(str(place.device) for place in places)
        remedy = ", and with gpu_layers some layers run on the CPU" if places[0].device.type == "cuda" else ""
        raise ModelError(
            f"{folder} does not fit in the free memory of {devices}{cache}. "
            f"`cogmill inspect` tells what it needs{remedy}"
        ) from None
