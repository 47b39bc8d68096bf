"""How long a server that is busy asks us to wait."""

from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

LONGEST_WAIT = 300  # seconds; the Hub counts requests over five minutes


def asked_wait(headers: Mapping[str, str]) -> float:
    """The seconds of `Retry-After`, which may also be a date. 0 if there is none that can be read."""
    value = headers.get("Retry-After", "").strip()
    if value.isdecimal():
        return float(value)
    try:
        return max(0, (parsedate_to_datetime(value) - datetime.now(UTC)).total_seconds())
    except (ValueError, TypeError):
        return 0
