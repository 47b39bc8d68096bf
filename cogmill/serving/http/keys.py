"""The API key: where a client puts it, and whether it is right."""

import secrets
from collections.abc import Mapping

from cogmill.serving.http.errors import UnauthorizedError


def bearer_token(headers: Mapping[str, str]) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" else ""


def check_key(given: str, api_key: str | None) -> None:
    if api_key and not secrets.compare_digest(given.encode("latin-1"), api_key.encode()):
        raise UnauthorizedError("the API key is missing or wrong")
