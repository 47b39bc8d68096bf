"""`cogmill serve` as a child process on the loopback address, and a client for Cog's routes."""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
import time
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil
import requests

TIMEOUT = 120.0  # seconds; whatever takes longer is taken to hang


class Server:
    def __init__(self, *flags: object, log: Path, environment: Mapping[str, str] | None = None) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url, self.log = f"http://127.0.0.1:{self.port}", log
        command = [sys.executable, "-m", "cogmill", "serve", "--port", str(self.port), *map(str, flags)]
        with log.open("w") as output:
            self.process = subprocess.Popen(command, stdout=output, stderr=output, env=environment, cwd=log.parent)

    def wait_for(self, route: str, status: str, seconds: float = 1800) -> None:
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(requests.RequestException):
                if (found := requests.get(self.url + route, timeout=10).json().get("status")) == status:
                    return
                if found == "SETUP_FAILED":
                    break
            time.sleep(0.1)
        raise RuntimeError(f"the server never reported {status}:\n{self.log.read_text()[-4000:]}")

    def family(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            parent = psutil.Process(self.process.pid)
            return [parent, *parent.children(recursive=True)]
        return []

    def close(self) -> None:
        family = self.family()
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


@contextlib.contextmanager
def cog_server(*flags: object, log: Path, environment: Mapping[str, str] | None = None) -> Iterator[Server]:
    with contextlib.closing(Server(*flags, log=log, environment=environment)) as server:
        server.wait_for("/health-check", "READY")
        yield server


def post(
    url: str, inputs: Mapping[str, Any], *, stream: bool = False, identity: str | None = None
) -> requests.Response:
    """Cog has no queue, and a slot frees just after its reply, so a 409 is tried again."""
    body, deadline = {"input": inputs, **({"id": identity} if identity else {})}, time.monotonic() + TIMEOUT
    headers = {"Accept": "text/event-stream"} if stream else {}
    while True:
        reply = requests.post(f"{url}/predictions", json=body, headers=headers, stream=stream, timeout=TIMEOUT)
        if reply.status_code != 409 or time.monotonic() > deadline:
            return reply
        reply.close()
        time.sleep(0.005)


def events(url: str, inputs: Mapping[str, Any], identity: str | None = None) -> Generator[tuple[str, Any], None, None]:
    """(name, data) of each server-sent event. Closing the generator disconnects."""
    with post(url, inputs, stream=True, identity=identity) as reply:
        reply.raise_for_status()
        name = ""
        for line in reply.iter_lines(chunk_size=None):
            if line.startswith(b"event:"):
                name = line[6:].strip().decode()
            elif line.startswith(b"data:"):
                yield name, json.loads(line[5:])


def cancel(url: str, identity: str) -> None:
    requests.post(f"{url}/predictions/{identity}/cancel", timeout=TIMEOUT)


def is_running(url: str, identity: str) -> bool:
    """Cog has no GET for this. A PUT reports a prediction that is running, and with a bad input it starts none."""
    return (
        requests.put(f"{url}/predictions/{identity}", json={"input": {"top_p": 2}}, timeout=TIMEOUT).status_code == 202
    )


def cancelled_at_once(url: str, inputs: Mapping[str, Any], identity: str) -> Any:
    """The reply to a prediction that is cancelled as soon as the server knows of it."""
    with ThreadPoolExecutor(1) as pool, contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc)) as line:
        reply = pool.submit(post, url, inputs, identity=identity)
        while not reply.done():
            line.request("POST", f"/predictions/{identity}/cancel")
            with line.getresponse() as answer:
                if answer.read() and answer.status == 200:
                    break
        return reply.result().json()


@contextlib.contextmanager
def stalled_upload(url: str, size: int) -> Iterator[http.client.HTTPConnection]:
    """A POST that has sent all of a body of that size but its last byte, unless the server hung up sooner."""
    parts = urlsplit(url)
    with contextlib.closing(http.client.HTTPConnection(parts.netloc, timeout=TIMEOUT)) as connection:
        headers = {"Content-Type": "application/json", "Content-Length": str(size)}
        with contextlib.suppress(ConnectionError):
            connection.request("POST", parts.path, b" " * (size - 1), headers)
        yield connection


@contextlib.contextmanager
def unread(url: str, body: Mapping[str, Any], accept: str = "*/*") -> Iterator[http.client.HTTPConnection]:
    """A POST whose reply nobody reads, from a client with the smallest buffer that the system allows."""
    parts = urlsplit(url)
    with contextlib.closing(http.client.HTTPConnection(parts.netloc)) as connection:
        connection.sock = socket.socket()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        connection.sock.settimeout(TIMEOUT)
        connection.sock.connect((parts.hostname, parts.port))
        connection.request("POST", parts.path, json.dumps(body), {"Content-Type": "application/json", "Accept": accept})
        yield connection
