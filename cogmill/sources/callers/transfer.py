"""GET requests on a caller's behalf.

They go over sockets of our own, to the very addresses that were checked. The libraries that fetch the operator's files
would look a name up again, go through the environment's proxy, and add logins from HF_TOKEN and ~/.netrc.
"""

import contextlib
import socket
import ssl
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from http.client import HTTPConnection, HTTPException, HTTPResponse, IncompleteRead
from typing import IO, NamedTuple

from urllib3 import HTTPHeaderDict
from urllib3.util import Retry

from cogmill.errors import InputError, ModelError
from cogmill.sources.callers import caps
from cogmill.sources.callers.urls import Url, may_connect, redirected
from cogmill.sources.retry import TransientError, asked_wait, busy_reason, is_transient, retried
from cogmill.sources.validators import ANSWER_SECONDS, Validators
from cogmill.version import __version__

_RETRY = Retry(total=2, backoff_factor=0.5)  # few and short, since the caller pays for the pauses
_LONGEST_PAUSE = 5
_CONNECT_SECONDS = 10
_REDIRECTS = (301, 302, 303, 307, 308)


class StatusError(ModelError):
    """The server refused, and would refuse again."""

    def __init__(self, what: str, status: int) -> None:
        super().__init__(f"{what} answered HTTP {status}; check the name, and that it is public and has not expired")
        self.status = status


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    validators: Validators


class Transfer:
    """The requests for one adapter, with one deadline. One thread makes them, and any other may `abort`."""

    def __init__(self, name: str, hosts: Collection[str]) -> None:
        self._name, self._hosts, self._deadline = name, hosts, time.monotonic() + caps.SECONDS
        self._aborted, self._lock = threading.Event(), threading.Lock()
        self._socket: socket.socket | None = None

    def check(self) -> None:
        if time.monotonic() > self._deadline:
            raise ModelError(f"{self._name} could not be fetched within the limit of {caps.SECONDS:,} s")
        if self._aborted.is_set():
            raise ModelError(f"{self._name} is no longer wanted")

    def abort(self) -> None:
        """Wakes the thread if it waits for the server."""
        with self._lock, contextlib.suppress(OSError):
            self._aborted.set()
            if self._socket is not None:
                self._socket.shutdown(socket.SHUT_RDWR)

    def get(
        self, url: Url, what: str, out: IO[bytes], limit: int, reserve: Callable[[int], None] | None = None
    ) -> Reply:
        """Writes the body to `out`. `reserve` is told of more bytes before they are written."""
        reserved = 0

        def attempt() -> Reply:
            nonlocal reserved
            size = out.truncate(out.seek(0))
            with self._followed(url, what, {}, caps.SILENT_SECONDS) as (reply, body):
                for block in self._blocks(body, what, limit, caps.SILENT_SECONDS):
                    size += len(block)
                    if size > reserved and reserve is not None:
                        reserve(size - reserved)
                        reserved = size
                    out.write(block)
            return reply

        return retried(attempt, _RETRY, _LONGEST_PAUSE, self._aborted.wait)

    def ask(self, url: Url, what: str, headers: Mapping[str, str], limit: int = 0) -> tuple[Reply, bytes]:
        """One brief try, for when a stored copy can serve instead. With a `limit`, the body is read too."""
        with self._followed(url, what, headers, ANSWER_SECONDS) as (reply, body):
            return reply, b"".join(self._blocks(body, what, limit, ANSWER_SECONDS)) if limit else b""

    @contextlib.contextmanager
    def _followed(
        self, url: Url, what: str, headers: Mapping[str, str], silence: float
    ) -> Iterator[tuple[Reply, HTTPResponse]]:
        """The reply at the end of the redirects, and its body, which is still to be read."""
        for _ in range(1 + caps.REDIRECTS):
            with contextlib.ExitStack() as stack:
                with _explained(what, silence):
                    response = stack.enter_context(self._response(url, headers, silence))
                status, received = response.status, HTTPHeaderDict(response.getheaders())
                if status == 200 or (status == 304 and headers):
                    yield Reply(status, received, Validators.of(url.whole, received)), response
                    return
            if is_transient(status):
                wait = asked_wait(received)
                raise TransientError(
                    f"{what} is not to be had now ({busy_reason(status, wait)}); try again later", wait
                )
            if status not in _REDIRECTS or not (location := received.get("Location")):
                raise StatusError(what, status)
            url = redirected(url, location, self._hosts, f"The redirect from {what}")
        raise ModelError(f"{what} redirects more than the limit of {caps.REDIRECTS} times")

    def _blocks(self, body: HTTPResponse, what: str, limit: int, silence: float) -> Iterator[bytes]:
        caps.check(body.length or 0, limit, "bytes", what)
        size = 0
        with _explained(what, silence):
            while block := body.read1(2**18):
                self.check()
                caps.check(size := size + len(block), limit, "bytes", what)
                yield block
            self.check()  # to the reader, an abort looks like the end
            if body.length:
                raise IncompleteRead(b"", body.length)

    @contextlib.contextmanager
    def _response(self, url: Url, headers: Mapping[str, str], silence: float) -> Iterator[HTTPResponse]:
        with contextlib.ExitStack() as stack:
            connection = stack.enter_context(contextlib.closing(HTTPConnection(url.host, url.port)))
            stack.callback(self._watch, None)
            line = self._connect(url, min(silence, _CONNECT_SECONDS))
            connection.sock = line.dup()  # TLS takes its socket over, and `abort` needs one too
            connection.sock.settimeout(silence)
            if url.scheme == "https":
                connection.sock = _encrypted(connection.sock, url.host)
            own = {"Host": url.authority, "User-Agent": f"cogmill/{__version__}"}
            connection.request("GET", url.target, headers={**own, **headers})
            yield stack.enter_context(connection.getresponse())

    def _connect(self, url: Url, seconds: float) -> socket.socket:
        self.check()
        found = socket.getaddrinfo(url.host, url.port, type=socket.SOCK_STREAM)
        failure: Exception = InputError(f"{url.host} has no public address, and its own is not in lora_hosts")
        for family, kind, _, _, address in found:
            if may_connect(str(address[0]), self._hosts):
                try:
                    self._watch(line := socket.socket(family, kind))
                    self.check()
                    line.settimeout(seconds)
                    line.connect(address)
                    return line
                except OSError as error:
                    failure = ConnectionError(error.errno, error.strerror or "no answer")
        raise failure

    def _watch(self, line: socket.socket | None) -> None:
        """Makes this the socket that `abort` shuts down, and closes the last."""
        with self._lock:
            if self._socket is not None:
                self._socket.close()
            self._socket = line


def _encrypted(line: socket.socket, host: str) -> ssl.SSLSocket:
    try:
        return ssl.create_default_context().wrap_socket(line, server_hostname=host)
    except ssl.SSLCertVerificationError as error:
        raise ModelError(f"{host} has a certificate that is not valid ({error.verify_message})") from None


@contextlib.contextmanager
def _explained(what: str, silence: float) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise ModelError(f"{what}: the server was silent; the limit is {silence:,} s") from None
    except (OSError, HTTPException) as error:  # its message may quote the URL, so only its kind is passed on
        reason = getattr(error, "strerror", None) or type(error).__name__
        raise TransientError(f"{what} could not be downloaded ({reason})") from None
