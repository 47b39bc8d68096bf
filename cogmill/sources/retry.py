"""Trying again after a failure that may pass, for all three kinds of download.

urllib3 counts the tries and spaces them. Its own loop is not used, because that ends where a reply's body begins, waits
as long as any server asks, and logs the whole of a signed URL.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from huggingface_hub.utils import parse_ratelimit_headers
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from cogmill.errors import ModelError

log = logging.getLogger(__name__)
T = TypeVar("T")

LONGEST_WAIT = 300  # seconds; the Hub counts requests over five minutes


class TransientError(ModelError):
    """A failure that may pass."""

    def __init__(self, message: str, wait: float = 0, *, progressed: bool = False) -> None:
        super().__init__(message)
        self.wait = wait  # the seconds for which the server asked to be left alone
        self.progressed = progressed  # whether the try got further than any before it


def is_transient(status: int) -> bool:
    return status in (408, 429) or status >= 500


def retried(
    attempt: Callable[[], T],
    policy: Retry,
    longest_wait: float = LONGEST_WAIT,
    sleep: Callable[[float], object] | None = None,
) -> T:
    """The result of `attempt`, which is called again after a `TransientError` for as long as `policy` allows."""
    retry = policy
    while True:
        try:
            return attempt()
        except TransientError as failure:
            if failure.progressed:
                retry = policy
            if not retry.total or failure.wait > longest_wait:
                raise
            retry = retry.increment(error=failure)
            pause = max(failure.wait, retry.get_backoff_time())
            log.info("%s. Trying again in %.0f s.", failure, pause)
            (sleep or time.sleep)(pause)


def asked_wait(headers: Mapping[str, str]) -> float:
    """The seconds of `Retry-After`, or until the Hub's `RateLimit` starts afresh. 0 if neither can be read."""
    waits = [0.0]
    with contextlib.suppress(InvalidHeader, ValueError, OverflowError):
        waits.append(float(Retry().parse_retry_after(headers.get("Retry-After", ""))))
    with contextlib.suppress(ValueError, OverflowError):
        limit = parse_ratelimit_headers({"RateLimit": headers.get("RateLimit", "")})
        if limit is not None and limit.remaining == 0:
            waits.append(float(limit.reset_in_seconds))
    return max(waits)


def busy_reason(status: int, wait: float) -> str:
    """What a status that may pass means, for a message."""
    reason = f"HTTP {status}, too many requests" if status == 429 else f"HTTP {status}"
    return f"{reason}, and the server asks for a wait of {wait:,.0f} s" if wait else reason
