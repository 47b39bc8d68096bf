"""Workers: processes that each run one function, so that its crash or hang harms no other work."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeAlias, TypeVar

from cogmill.errors import EngineError
from cogmill.workers import child

T = TypeVar("T")
_Process: TypeAlias = subprocess.Popen[bytes]

_PATIENCE = 0.1  # seconds after which a call counts as slow. Starting a process takes about as long
_KEPT = 2  # idle processes


class WorkerError(Exception):
    """The process ended during a call. The message goes on from "the process"."""

    def __init__(self, status: int) -> None:
        super().__init__(f"was killed by signal {-status}" if status < 0 else f"exited with status {status}")
        self.timed_out = status == -signal.SIGPROF
        self.out_of_memory = status in (child.OUT_OF_MEMORY, -signal.SIGABRT)  # Rust aborts
        self.out_of_stack = status in (-signal.SIGSEGV, -signal.SIGBUS)


class Workers(Generic[T]):
    """Calls take turns at one process, which starts at first use. Any thread may call.

    While every process is held by a slow call, another is started, up to `most`. Each may take `mebibytes` of memory.
    `function` stands at the top level of its file, and returns its failures: an exception ends the process.
    """

    def __init__(self, function: Callable[..., T], *, most: int = 1, mebibytes: int | None = None) -> None:
        self._command = [sys.executable, "-P", child.__file__, function.__code__.co_filename, function.__name__]
        if mebibytes is not None:
            self._command.append(str(mebibytes))
        self._most = most
        self._changed = threading.Condition()
        self._idle: list[_Process] = []
        self._busy: dict[_Process, float] = {}  # with the time at which each was taken
        self._closed = False

    def call(self, *arguments: Any, cpu_seconds: float = 0) -> T:
        """The function's result, within `cpu_seconds` unless that is 0. Raises `WorkerError` if the process ends."""
        request = pickle.dumps((arguments, cpu_seconds))
        process, answered = self._take(), False
        assert process.stdin and process.stdout
        try:
            with contextlib.suppress(BrokenPipeError, EOFError, pickle.UnpicklingError):
                process.stdin.write(request)
                process.stdin.flush()
                result: T = pickle.load(process.stdout)
                answered = True
                return result
            process.communicate()  # its pipes have closed, and a kill could take the place of its own status
        finally:
            self._give_back(process, usable=answered)  # after an interrupt, its result would reach the next caller
        raise WorkerError(process.returncode)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for process in self._busy:
                process.kill()
            while self._idle:
                _stop(self._idle.pop())
            self._changed.notify_all()

    def _take(self) -> _Process:
        with self._changed:
            while not self._closed:
                if self._idle and self._idle[-1].poll() is not None:  # it was killed from outside
                    _stop(self._idle.pop())
                elif self._idle or (len(self._busy) < self._most and all(map(_is_slow, self._busy.values()))):
                    process = self._idle.pop() if self._idle else self._start()
                    self._busy[process] = time.monotonic()
                    return process
                else:
                    self._changed.wait(_PATIENCE / 2)
        raise EngineError("the model was closed")

    def _start(self) -> _Process:
        return subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            process_group=0,  # Ctrl-C is for the parent, and a worker ends when its input does
        )

    def _give_back(self, process: _Process, *, usable: bool) -> None:
        with self._changed:
            del self._busy[process]
            self._changed.notify()
            if usable and not self._closed and len(self._idle) < _KEPT:
                self._idle.append(process)
                return
        _stop(process)


def call_once(function: Callable[..., T], *arguments: Any, mebibytes: int | None = None, cpu_seconds: float = 0) -> T:
    """`Workers.call` in a process that serves no other call."""
    with contextlib.closing(Workers(function, mebibytes=mebibytes)) as workers:
        return workers.call(*arguments, cpu_seconds=cpu_seconds)


def _is_slow(taken: float) -> bool:
    return time.monotonic() - taken > _PATIENCE


def _stop(process: _Process) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()
    process.wait()
