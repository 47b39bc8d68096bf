"""An application on uvicorn."""

import asyncio
import contextlib
import gc
import sys

import uvicorn
from starlette.applications import Starlette
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from cogmill import limits
from cogmill.llm import LLM

GRACE_SECONDS = 300  # after SIGTERM, for running requests


class Connection(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    """A connection that hangs up on a client that has stopped reading.

    An application can only give up its reply. uvicorn would then keep the socket until the client had read the rest.
    """

    _hang_up: asyncio.TimerHandle | None = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._hang_up = asyncio.get_running_loop().call_later(limits.UNREAD_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_timer()

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._stop_timer()

    def _stop_timer(self) -> None:
        if self._hang_up is not None:
            self._hang_up.cancel()


async def check_address(host: str, port: int) -> None:
    """Bind as uvicorn will, so that a port that is taken need not wait for the model."""
    (await asyncio.get_running_loop().create_server(asyncio.Protocol, host, port, start_serving=False)).close()


def serve(app: Starlette, llm: LLM, host: str, port: int) -> None:
    """Serve until SIGTERM or Ctrl-C. If the engine fails, its requests get their errors, and then this raises."""

    class Server(uvicorn.Server):
        async def on_tick(self, counter: int) -> bool:
            return await super().on_tick(counter) or not llm.healthy

    config = uvicorn.Config(
        app,
        host,
        port,
        http=Connection,
        access_log=False,
        timeout_graceful_shutdown=GRACE_SECONDS,
        use_colors=sys.stderr.isatty(),  # where it logs; it would go by stdout
    )
    gc.freeze()  # or every full collection would stop all streams for 0.15 s, to go over torch's own objects
    try:
        with contextlib.suppress(KeyboardInterrupt):
            Server(config).run()
    finally:
        gc.unfreeze()
    if not llm.healthy:
        llm.generate([0], max_new_tokens=1)  # a failed engine refuses with its reason
