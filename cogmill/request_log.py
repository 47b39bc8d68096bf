"""The one line that a server logs for each request. It holds counts and times, and never any text."""

import logging
import time
import uuid
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal
from urllib.parse import quote

from cogmill.errors import BusyError, InputError, ModelError, without_secrets

if TYPE_CHECKING:
    from cogmill.stream import Stream

log = logging.getLogger(__name__)

Outcome = Literal["stop", "length", "tool_calls", "cancelled", "refused", "busy", "failed"]


@dataclass
class RequestRecord:
    """Made when a request arrives, filled in as it goes, and logged at its end."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    lora: str | None = None
    streams: list["Stream"] = field(default_factory=list)
    n: int = 1  # consecutive streams that answer one prompt, which counts once
    error: BaseException | None = None  # only its kind is logged, since its message may quote the request
    arrived: float = field(default_factory=time.monotonic)

    @property
    def outcome(self) -> Outcome:
        if isinstance(self.error, InputError | ModelError):
            return "refused"
        if self.error is not None:
            return "busy" if isinstance(self.error, BusyError) else "failed"
        endings: list[Outcome] = [s.completion.finish_reason if s.completion else "cancelled" for s in self.streams]
        notable: tuple[Outcome, ...] = ("cancelled", "length", "tool_calls", "stop")
        return min(endings, key=notable.index, default="cancelled")

    def log(self) -> None:
        prompts, times = self.streams[:: self.n], [stream.times for stream in self.streams]
        tokens = sum(stream.completion_tokens for stream in self.streams)
        queued = min((one.started - one.submitted for one in times if one.started), default=None)
        first = min((one.first_token for one in times if one.first_token), default=None)
        last = max((one.last_token for one in times if one.last_token), default=None)
        later = sum(max(0, stream.completion_tokens - 1) for stream in self.streams)  # first tokens come of prefill
        fields = {
            "id": _word(self.id),
            "lora": self.lora and _word(without_secrets(self.lora)),
            "prompt_tokens": sum(stream.prompt_tokens for stream in prompts),
            "cached_tokens": sum(stream.cached_tokens for stream in prompts),
            "completion_tokens": tokens,
            "queued": None if queued is None else f"{queued:.3f}s",
            "first_token": None if first is None else f"{first - self.arrived:.3f}s",
            "rate": f"{later / (last - first):.1f}/s" if later and first and last and last > first else None,
            "outcome": self.outcome,
        }
        log.info("request %s", " ".join(f"{name}={'-' if value is None else value}" for name, value in fields.items()))


def _word(text: str) -> str:
    """A caller's text, in a form that cannot pass for another field of the line."""
    return quote(text[:200], safe="/:@", errors="replace")
