"""Watching over Cog's server, for what it does not do itself.

- It stays up when its setup has failed or its worker has died. Here it is stopped, and the reason is raised.
- Its worker drops a cancel that overtakes the prediction, inside coglet and before any of our code runs. The server
  logs every cancel with the prediction's id, so each is sent again until that prediction has ended.
- Its log for consoles prints a caller's id as it is, line breaks included. So the lines are made here, from JSON.
"""

import contextlib
import json
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import requests

from cogmill.errors import CogmillError, EngineError, ModelError, printable

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_HEALTH_SECONDS = 1.0
_CANCEL_SECONDS = 0.05  # a cancel that did arrive has usually ended its prediction by then
_STOP_SECONDS = 10.0  # for the last replies of a server that has failed


def supervise(environment: Mapping[str, str], folder: Path, host: str, port: int) -> None:
    """Runs the server until it ends, passing on signals and its log."""
    api, signals = _Api(f"http://{host}:{port}"), list[int]()
    command = [sys.executable, "-m", "cogmill.serving.cog.tethered", "--host", host]
    for_console = environment.get("LOG_FORMAT", "console") == "console"
    environment = {**environment, "LOG_FORMAT": "json", "PORT": str(port)}
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, cwd=folder, env=environment)

    def forward(number: int, _frame: object) -> None:
        signals.append(number)
        server.send_signal(number)

    for number in _SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGINT:  # nohup stays in force
            signal.signal(number, forward)
    relay = threading.Thread(target=_relay, args=(server.stderr, api, for_console), daemon=True)
    relay.start()
    try:
        while not _ended(server, _HEALTH_SECONDS):
            if (fault := _fault(api.health())) and not signals:
                server.terminate()
                _ended(server, _STOP_SECONDS)
                raise fault
    finally:
        server.kill()
        server.wait()
        relay.join(1)  # for its last lines; a worker that is still loading holds the pipe open
    if server.returncode:
        code = server.returncode
        raise EngineError(f"Cog's server ended with {f'status {code}' if code > 0 else signal.Signals(-code).name}")


class _Api:
    def __init__(self, url: str) -> None:
        self._url = url

    def health(self) -> dict[str, Any]:
        return self._call("GET", "/health-check")

    def cancel(self, prediction: str) -> None:
        self._call("POST", f"/predictions/{quote(prediction, safe='')}/cancel")

    def _call(self, method: str, route: str) -> dict[str, Any]:
        with requests.Session() as session, contextlib.suppress(requests.RequestException):
            session.trust_env = False  # no proxy
            return dict(session.request(method, self._url + route, timeout=15).json())
        return {}  # it is not listening yet, or no longer


def _ended(server: subprocess.Popen[bytes], seconds: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        server.wait(seconds)
    return server.returncode is not None


def _fault(health: Mapping[str, Any]) -> CogmillError | None:
    """What a health reply tells of that only a restart mends."""
    status, reason = health.get("status"), health.get("user_healthcheck_error") or ""
    if status == "SETUP_FAILED":
        lines = health["setup"].get("logs", "").strip().splitlines()
        return ModelError(f"the model did not load: {lines[-1] if lines else 'see the log above'}")
    if status not in ("UNHEALTHY", "DEFUNCT") or "timed out" in reason:  # a slow answer is only a busy worker
        return None
    if "returned False" in reason:
        return EngineError("the engine has failed; the log above says why")
    return EngineError(f"Cog's worker has died, perhaps killed for lack of memory ({reason or status})")


def _relay(log: Iterable[bytes], api: _Api, for_console: bool) -> None:
    """Copies the server's log, and repeats its cancels. A repeat that finds the prediction is logged in its turn."""
    due: dict[str, float] = {}  # by prediction, when its cancel is sent again
    waiting = threading.Event()

    def repeat() -> None:
        while waiting.wait():
            waiting.clear()
            for prediction, when in due.copy().items():
                time.sleep(max(0, when - time.monotonic()))
                if due.pop(prediction, None):
                    api.cancel(prediction)

    threading.Thread(target=repeat, daemon=True).start()
    for line in log:
        record = _log_record(line)
        match record.get("fields"):
            case {"message": "Cancelling prediction", "prediction_id": str(prediction)}:
                due.setdefault(prediction, time.monotonic() + _CANCEL_SECONDS)
                waiting.set()
            case {"message": "Prediction cancelled" | "Starting prediction", "prediction_id": str(prediction)}:
                due.pop(prediction, None)  # a client may use the id again
        with contextlib.suppress(OSError):  # the server must not block because nobody reads its log
            sys.stderr.buffer.write(_console_line(record) if record and for_console else line)
            sys.stderr.buffer.flush()


def _log_record(line: bytes) -> dict[str, Any]:
    """Empty for a line that is not of Cog's own log, such as a traceback's."""
    with contextlib.suppress(ValueError):
        match json.loads(line):
            case {"timestamp": _, "level": _, "target": _, "fields": dict()} as record:
                return dict(record)
    return {}


def _console_line(record: Mapping[str, Any]) -> bytes:
    fields = dict(record["fields"])
    words = [record["timestamp"], record["level"], f"{record['target']}:", fields.pop("message", "")]
    words += [f"{name}={value}" for name, value in fields.items()]
    return f"{printable(' '.join(words))}\n".encode()
