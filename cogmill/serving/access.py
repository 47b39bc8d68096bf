"""Keeping web pages away from a server, which their visitors' browsers may be able to reach.

A page can send a POST anywhere, and the browser then names the page in `Origin`. A page whose own name has been pointed
at this machine need not send that, but then `Host` has that name.
"""

import re
from ipaddress import ip_address
from typing import Any, Self

from pydantic import Field, field_validator

from cogmill.errors import brief
from cogmill.options import host_name
from cogmill.settings import Settings

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/?#*\s]+")
_PORT = re.compile(r":\d*$")


class Access(Settings):
    allow_origin: tuple[str, ...] = Field(
        default=(),
        description="A web origin whose pages may call the server, such as https://example.com, or * for any."
        " May be repeated [default: none].",
    )
    allow_host: tuple[str, ...] = Field(
        default=(),
        description="A further name in Host, or * for any, for a server on the loopback address with no key."
        " May be repeated [default: localhost and addresses].",
    )

    @field_validator("allow_origin", mode="before")
    @classmethod
    def _as_browsers_send_them(cls, given: Any) -> Any:
        origins = [origin.rstrip("/") for origin in _entries(given)]
        for origin in origins:
            if not _ORIGIN.fullmatch(origin):
                raise ValueError(f"{brief(origin)} should be * or a scheme and a host, as in https://example.com")
        return origins

    @field_validator("allow_host", mode="before")
    @classmethod
    def _bare_names(cls, given: Any) -> Any:
        names = {text: text if text == "*" else _name_in(text) for text in _entries(given)}
        for text, name in names.items():
            if name is None:
                raise ValueError(f"{brief(text)} should be * or a host name with no scheme, as in llm.example.com")
        return list(names.values())

    def listening_on(self, host: str) -> Self:
        """A server that others can reach goes by whatever names they have for it."""
        return self if is_loopback(host) else self.model_copy(update={"allow_host": ("*",)})

    def refusal(self, origin: str | None, host: str | None) -> str | None:
        """Why a request with these headers is not served, or None if it is."""
        if origin is not None and {"*", origin.lower()}.isdisjoint(self.allow_origin):
            return f"pages from {brief(origin)} may not call this server; --allow-origin names those that may"
        if host is not None and "*" not in self.allow_host:
            name = _name_in(host) or ""
            if name not in self.allow_host and not is_loopback(name) and not _is_address(name):
                return f"this server does not go by the name {brief(host)}; --allow-host adds one"
        return None


def is_loopback(host: str) -> bool:
    name = host_name(host) or ""
    return ip_address(name).is_loopback if _is_address(name) else name.rpartition(".")[2] == "localhost"


def _is_address(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return False
    return True


def _name_in(host: str) -> str | None:
    return host_name(_PORT.sub("", host))


def _entries(given: Any) -> list[str]:
    texts = given if isinstance(given, list | tuple) else [given]
    return [entry.strip().lower() for text in texts for entry in str(text).split(",")]
