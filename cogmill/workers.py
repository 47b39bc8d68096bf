"""A script that answers each line with a line, in processes of its own, where a crash or a hang harms no other work."""

import contextlib
import os
import subprocess
import sys
import threading
import time
from typing import TypeAlias

from cogmill.errors import EngineError

_Process: TypeAlias = subprocess.Popen[bytes]

_PATIENCE = 0.1  # seconds after which a request counts as slow. Starting a process takes about as long
_KEPT = 2  # idle processes


class LineWorkers:
    """Requests take turns at one process, which starts at first use. Any thread may ask.

    While every process is held by a slow request, another is started, up to `most`.
    """

    def __init__(self, script: str, *arguments: str, most: int) -> None:
        self._command, self._most = [sys.executable, "-P", script, *arguments], most
        self._changed = threading.Condition()
        self._idle: list[_Process] = []
        self._busy: dict[_Process, float] = {}  # with the time at which each was taken
        self._closed = False

    def ask(self, request: bytes) -> bytes | int:
        """The reply, or the exit status if the process died over this request."""
        process, line = self._take(), b""
        try:
            assert process.stdin and process.stdout
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(request + b"\n")
                process.stdin.flush()
            line = process.stdout.readline()
        finally:
            # With no whole line, it has died, or we were interrupted and its reply would reach the next caller.
            self._give_back(process, usable=line.endswith(b"\n"))
        return line if line.endswith(b"\n") else process.returncode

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
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        return subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)

    def _give_back(self, process: _Process, *, usable: bool) -> None:
        with self._changed:
            del self._busy[process]
            self._changed.notify()
            if usable and not self._closed and len(self._idle) < _KEPT:
                self._idle.append(process)
                return
        _stop(process)


def _is_slow(taken: float) -> bool:
    return time.monotonic() - taken > _PATIENCE


def _stop(process: _Process) -> None:
    """Its exit status stays its own, if it was already ending."""
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()
    process.wait()
