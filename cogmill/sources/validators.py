"""HTTP's validators, by which a server says whether a stored copy is still what a URL gives."""

import hashlib
import re
from collections.abc import Mapping
from typing import Self

from pydantic import BaseModel

ANSWER_SECONDS = 3  # after this long with no word from the server, the stored copy is used
_PLAIN = re.compile(r"[ -~]{1,256}")  # what is fit to be sent back in a header


class Validators(BaseModel):
    place: str  # a digest of where the redirects led, since the others hold only for one place
    etag: str | None
    modified: str | None
    length: str | None

    @classmethod
    def of(cls, final_url: str, headers: Mapping[str, str]) -> Self:
        def header(name: str) -> str | None:
            return value if _PLAIN.fullmatch(value := headers.get(name, "")) else None

        modified = header("Last-Modified")
        return cls(
            place=hashlib.sha256(final_url.partition("?")[0].encode()).hexdigest(),
            etag=header("ETag"),
            modified=None if modified == header("Date") else modified,  # it may change again within that second
            length=header("Content-Length"),
        )

    @property
    def conditions(self) -> dict[str, str]:
        """`If-Modified-Since` is not among them: many servers take a return to an older file for no change."""
        return {"If-None-Match": self.etag} if self.etag else {}

    def still_hold(self, status: int, now: "Validators") -> bool:
        """Whether the reply to a request with `conditions` shows that the content is the same."""
        if self.etag is None and self.modified is None:
            return False
        return self.place == now.place if status == 304 else self == now
