"""GET requests on a caller's behalf.

They go over sockets of our own, to the very addresses that were checked. The libraries that fetch the operator's files
would look a name up again, go through the environment's proxy, and add logins from HF_TOKEN and ~/.netrc.
"""

import contextlib
import socket
import ssl
import threading
import time
from collections.abc import Callable, Collection, Generator, Iterator
from http.client import HTTPConnection, HTTPException, HTTPResponse, IncompleteRead
from typing import IO

from cogmill.errors import InputError, ModelError
from cogmill.formats.sources.retry import asked_wait
from cogmill.formats.sources.untrusted import caps
from cogmill.formats.sources.untrusted.urls import Url, may_connect, redirected
from cogmill.version import __version__

_PAUSES = (0.25, 1)  # seconds before each further try; short, since the caller pays for them
_LONGEST_PAUSE = 5
_CONNECT_SECONDS = 10
_REDIRECTS = (301, 302, 303, 307, 308)


class StatusError(ModelError):
    def __init__(self, what: str, status: int, wait: float) -> None:
        super().__init__(f"{what} answered HTTP {status}; check the name, and that it is public and has not expired")
        self.status, self.wait = status, wait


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

    def get(self, url: Url, what: str, out: IO[bytes], limit: int, reserve: Callable[[int], None] | None = None) -> int:
        """Writes the body to `out`, and returns its size. `reserve` is told of more bytes before they are written."""
        pauses, reserved = iter(_PAUSES), 0
        while True:
            size = out.truncate(out.seek(0))
            try:
                with contextlib.closing(self._body(url, what, limit)) as blocks:
                    for block in blocks:
                        if (size := size + len(block)) > reserved and reserve is not None:
                            reserve(size - reserved)
                            reserved = size
                        out.write(block)
                return size
            except (_DroppedError, StatusError) as error:
                passing = not isinstance(error, StatusError) or error.status in (408, 429) or error.status >= 500
                if not passing or error.wait > _LONGEST_PAUSE or (pause := next(pauses, None)) is None:
                    raise
                self._aborted.wait(max(pause, error.wait))

    def _body(self, url: Url, what: str, limit: int) -> Generator[bytes, None, None]:
        try:
            for _ in range(1 + caps.REDIRECTS):
                with self._reply(url) as reply:
                    if reply.status == 200:
                        yield from self._blocks(reply, what, limit)
                        return
                    if reply.status not in _REDIRECTS or not (location := reply.getheader("Location")):
                        wait = asked_wait({"Retry-After": reply.getheader("Retry-After", "")})
                        raise StatusError(what, reply.status, wait)
                url = redirected(url, location, self._hosts, f"The redirect from {what}")
        except ssl.SSLCertVerificationError as error:
            raise ModelError(f"{url.host} has a certificate that is not valid ({error.verify_message})") from None
        except TimeoutError:
            raise ModelError(f"{what}: the server was silent; the limit is {caps.SILENT_SECONDS:,} s") from None
        except (OSError, HTTPException) as error:  # its message may quote the URL, so only its kind is passed on
            reason = getattr(error, "strerror", None) or type(error).__name__
            raise _DroppedError(f"{what} could not be downloaded ({reason})") from None
        raise ModelError(f"{what} redirects more than the limit of {caps.REDIRECTS} times")

    def _blocks(self, reply: HTTPResponse, what: str, limit: int) -> Iterator[bytes]:
        caps.check(reply.length or 0, limit, "bytes", what)
        size = 0
        while block := reply.read1(2**18):
            self.check()
            caps.check(size := size + len(block), limit, "bytes", what)
            yield block
        self.check()  # to the reader, an abort looks like the end
        if reply.length:
            raise IncompleteRead(b"", reply.length)

    @contextlib.contextmanager
    def _reply(self, url: Url) -> Iterator[HTTPResponse]:
        with contextlib.ExitStack() as stack:
            connection = stack.enter_context(contextlib.closing(HTTPConnection(url.host, url.port)))
            stack.callback(self._watch, None)
            connection.sock = self._connect(url).dup()  # TLS takes its socket over, and `abort` needs one too
            connection.sock.settimeout(caps.SILENT_SECONDS)
            if url.scheme == "https":
                connection.sock = ssl.create_default_context().wrap_socket(connection.sock, server_hostname=url.host)
            headers = {"Host": url.authority, "User-Agent": f"cogmill/{__version__}"}
            connection.request("GET", url.target, headers=headers)
            yield stack.enter_context(connection.getresponse())

    def _connect(self, url: Url) -> socket.socket:
        self.check()
        found = socket.getaddrinfo(url.host, url.port, type=socket.SOCK_STREAM)
        failure: Exception = InputError(f"{url.host} has no public address, and its own is not in lora_hosts")
        for family, kind, _, _, address in found:
            if may_connect(str(address[0]), self._hosts):
                try:
                    self._watch(line := socket.socket(family, kind))
                    self.check()
                    line.settimeout(_CONNECT_SECONDS)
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


class _DroppedError(ModelError):
    wait = 0.0
