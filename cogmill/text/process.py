"""A script that answers each line with a line, in a process of its own, where a crash or a hang harms no other work."""

import contextlib
import os
import subprocess
import sys
import threading

from cogmill.errors import EngineError


class LineProcess:
    """Starts at first use, and again after it has died. Safe to share between threads."""

    def __init__(self, script: str) -> None:
        self._script, self._lock = script, threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False

    def ask(self, request: bytes) -> bytes | int:
        """The reply, or the exit status if the process died over this request."""
        with self._lock:
            if self._closed:
                raise EngineError("the model was closed")
            line = b""
            try:
                line = self._exchange(request + b"\n")
            finally:
                # If it did not die, we were interrupted, and its reply would reach the next caller.
                status = None if line.endswith(b"\n") else self._stop()
        return line if status is None else status

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._stop()

    def _exchange(self, request: bytes) -> bytes:
        if self._process is None or self._process.poll() is not None:
            self._stop()
            self._process = subprocess.Popen(
                [sys.executable, "-P", self._script],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(request)
            self._process.stdin.flush()
        return self._process.stdout.readline()

    def _stop(self) -> int:
        """Returns the exit status, which is the process's own if it was already ending."""
        process, self._process = self._process, None
        if process is None:
            return 0
        with contextlib.suppress(BrokenPipeError), process:
            process.kill()
        return process.wait()
