"""The one generation loop: a thread that schedules a step, launches it, and hands out the results."""

import logging
import threading
import time
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Protocol

import torch

from cogmill import hardware, limits
from cogmill.engine.adapter_slots import AdapterSlots
from cogmill.engine.job import Drawn, Event, Job
from cogmill.engine.readout import Readout
from cogmill.engine.scheduler import Capacity, Drafter, Scheduler, Step
from cogmill.errors import BusyError, EngineError
from cogmill.kernels.sampler_state import FAILED

log = logging.getLogger(__name__)

STALL_SECONDS = 600.0  # a step that takes longer is taken for a hung device
_NO_TOKEN = "the model's logits hold NaN or infinity, or leave no token to draw"


class Runner(Protocol):
    """What executes steps. After it is made, it is called from the engine's thread only."""

    capacity: Capacity
    runs_ahead: bool  # whether `launch` returns before the step has run, so that the next can be queued behind it
    drafter: Drafter | None
    pool: AdapterSlots | None  # of adapters

    def bind_thread(self) -> None: ...

    def launch(self, step: Step[Job]) -> Readout: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Stats:
    waiting: int
    running: int
    pages: int
    pages_in_use: int
    reused_tokens: int  # prompt tokens that came from the prefix cache
    preemptions: int  # times that a sequence was set aside for lack of pages
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    loras_on_device: int = 0
    lora_uploads: int = 0  # times that an adapter was copied into the pool
    loras: int = 0  # those with a name
    lora_host_bytes: int = 0  # of the adapters that wait in host memory


class Engine:
    def __init__(self, runner: Runner) -> None:
        self._scheduler: Scheduler[Job] = Scheduler(runner.capacity, runner.drafter, runner.pool)
        self._mail: SimpleQueue[tuple[Job, bool] | None] = SimpleQueue()  # (job, whether to add it), or None to stop
        self._lock = threading.RLock()  # re-entrant, because the collector may close a forgotten LLM at any point
        self._jobs: set[Job] = set()  # submitted and not ended
        self._ended_by: str | None = None
        self._step_started: float | None = None
        self._thread = threading.Thread(target=self._run, args=(runner,), name="cogmill-engine", daemon=True)
        self._thread.start()

    @property
    def healthy(self) -> bool:
        """Asking also ends the waiting requests if a step has hung, which the engine's own thread cannot notice."""
        if (started := self._step_started) is not None and time.monotonic() - started > STALL_SECONDS:
            self._shut(f"the engine failed: a step has run for more than {STALL_SECONDS:g} seconds")
        return self._ended_by is None

    @property
    def stats(self) -> Stats:
        scheduler = self._scheduler
        running, pool = len(scheduler.running), scheduler.pool
        waiting = max(0, len(self._jobs) - running)
        totals = scheduler.reused_tokens, scheduler.preemptions, scheduler.drafted_tokens, scheduler.accepted_tokens
        loras = len(scheduler.loras.occupied), scheduler.loras.uploads
        return Stats(waiting, running, pool.size, pool.size - pool.free, *totals, *loras)

    def submit(self, job: Job) -> None:
        with self._lock:
            if self._ended_by is not None:
                raise EngineError(self._ended_by)
            if len(self._jobs) >= limits.WAITING_REQUESTS + self._scheduler.capacity.max_batch:
                raise BusyError(
                    f"{limits.WAITING_REQUESTS:,} requests are waiting, which is the limit; try again later"
                )
            self._jobs.add(job)
            self._mail.put((job, True))

    def cancel(self, job: Job) -> None:
        """Takes no lock, so it is safe in a finalizer."""
        self._mail.put((job, False))

    def close(self) -> None:
        hung = not self.healthy and self._step_started is not None
        self._shut("the model was closed")
        if not hung and threading.current_thread() is not self._thread:
            self._thread.join()

    def _shut(self, reason: str) -> None:
        with self._lock:
            self._ended_by = self._ended_by or reason
            jobs, self._jobs = self._jobs, set()
        self._mail.put(None)
        for job in jobs:
            job.send(EngineError(self._ended_by))

    def _run(self, runner: Runner) -> None:
        try:
            runner.bind_thread()
            with torch.inference_mode():
                self._serve(runner)
        except BaseException as error:
            log.exception("The engine failed and cannot go on")
            self._shut(f"the engine failed: {type(error).__name__}: {error}")
        finally:
            self._step_started = None
            runner.close()

    def _serve(self, runner: Runner) -> None:
        in_flight: Readout | None = None
        idle = True
        verified_at: float | None = None  # when the result of a step with drafts came, if that was the last step
        while self._read_mail(wait=idle):
            self._step_started = time.monotonic()
            step = self._scheduler.next()
            for job in step.admitted if step else ():
                job.times.started = job.times.started or self._step_started
            launched = None if step is None else runner.launch(step)
            if verified_at is not None and runner.drafter is not None and step is not None and not step.prefill:
                runner.drafter.note_idle(time.monotonic() - verified_at)
            verified_at = None
            # A sequence that ends in the earlier step has a row in the later one too. That row's token is dropped.
            if in_flight is not None:
                self._deliver(in_flight.collect())
            if (in_flight := launched) is not None:
                in_flight.finish_launch()
            if step is not None and launched is not None and (step.drafts or not runner.runs_ahead):
                events, in_flight = launched.collect(), None  # the next step depends on how many drafts were accepted
                arrived = time.monotonic()
                self._deliver(events)
                verified_at = arrived if runner.runs_ahead and self._jobs else None
            self._step_started = None
            idle = not self._jobs and in_flight is None
            if idle:
                hardware.release_threads()  # they would slow another model in this process

    def _read_mail(self, *, wait: bool) -> bool:
        while wait or not self._mail.empty():
            if (letter := self._mail.get()) is None:
                return False
            job, add = letter
            if add:
                self._scheduler.add(job)
            else:
                self._drop(job)
            wait = False
        return True

    def _deliver(self, events: list[tuple[Job, Event]]) -> None:
        for job, event in events:
            if job.ended:
                continue
            if isinstance(event, Drawn) and event.token == FAILED:
                self._drop(job)
                event = EngineError((job.guide and job.guide.failure) or _NO_TOKEN)
            elif isinstance(event, Drawn):
                finish = self._scheduler.record(job, event.token, after_draft=event.after_draft)
                if finish:
                    self._drop(job)
                    event = event._replace(finish=finish)
                elif job.guide is not None:
                    job.guide.advance(event.token)
            job.send(event)

    def _drop(self, job: Job) -> None:
        self._scheduler.remove(job)
        with self._lock:
            self._jobs.discard(job)
