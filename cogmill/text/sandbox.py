"""Rendering a model's chat template, which is untrusted code, in a process of its own."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from typing import Any

from cogmill import limits
from cogmill.errors import EngineError, InputError
from cogmill.text import template_worker

_OUTPUT_LIMIT = 2 * limits.PROMPT_BYTES  # characters: the messages, and as much again for the template's own text


class Sandbox:
    """Starts its process at first use, and again after a template has been stopped. Safe to share between threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False

    def render(self, source: str, variables: dict[str, Any]) -> str:
        request = json.dumps({"source": source, "variables": variables, "limit": _OUTPUT_LIMIT}).encode() + b"\n"
        with self._lock:
            if self._closed:
                raise EngineError("the model was closed")
            line = b""
            try:
                line = self._exchange(request)
            finally:
                # If it did not die, we were interrupted, and its reply would reach the next caller.
                status = None if line.endswith(b"\n") else self._stop()
        if status is None:
            reply = json.loads(line)
        elif status == -signal.SIGPROF:
            reply = {"error": f"it ran for more than {template_worker.CPU_SECONDS} seconds"}
        else:
            cause = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            raise EngineError(f"the process that runs chat templates {cause}; the next request starts another")
        if "error" in reply:
            raise InputError(f"the model's chat template failed on these messages: {reply['error']}", "messages")
        return str(reply["text"])

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._stop()

    def _exchange(self, request: bytes) -> bytes:
        if self._process is None or self._process.poll() is not None:
            self._stop()
            self._process = subprocess.Popen(
                [sys.executable, "-P", template_worker.__file__],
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
