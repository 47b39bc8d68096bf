"""The two things that a caller may name, an archive's URL and a Hub id, and how each becomes a folder."""

import io
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from huggingface_hub import constants
from pydantic import BaseModel, Field, ValidationError

from cogmill.errors import InputError, ModelError, brief
from cogmill.sources.archive import adapter_in
from cogmill.sources.callers import caps, contents
from cogmill.sources.callers.archives import CappedArchive
from cogmill.sources.callers.store import Entry
from cogmill.sources.callers.transfer import Reply, StatusError, Transfer
from cogmill.sources.callers.urls import Url, allowed_url
from cogmill.sources.signed_urls import shown
from cogmill.sources.unpack import unpack
from cogmill.sources.validators import Validators

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?:@(\w[\w./+-]{0,199}))?", re.ASCII)
FRESH_SECONDS = 60  # for which a Hub id is taken to name the same commit


class Version(NamedTuple):
    """Which content a source gave."""

    mark: str  # an archive's validators, or a commit
    fresh_for: float  # the seconds for which its server need not be asked again


class GoneError(ModelError):
    """The source may no longer be served, even from a stored copy."""


@dataclass(frozen=True)
class Archive:
    url: Url

    def __str__(self) -> str:
        return str(self.url)

    @property
    def identity(self) -> str:
        """The signature is part of it: without one, a caller must not get what another fetched with one."""
        return self.url.whole

    def confirm(self, mark: str, transfer: Transfer) -> Version | None:
        """The version of this mark, if the URL still gives it."""
        stored = Validators.model_validate_json(mark)
        reply, _ = transfer.ask(self.url, str(self), stored.conditions)
        return Version(mark, _max_age(reply)) if stored.still_hold(reply.status, reply.validators) else None

    def fill(self, folder: Path, entry: Entry, transfer: Transfer) -> Version:
        file, unpacked = entry.path / "archive", entry.path / "unpacked"
        with file.open("wb") as out:
            reply = transfer.get(self.url, str(self), out, caps.DOWNLOAD_BYTES, entry.grow)
        unpack(file, unpacked, str(self), CappedArchive(str(self), entry.grow, transfer.check))
        inner = adapter_in(unpacked, str(self)) or unpacked
        names = [path.name for path in inner.iterdir() if path.is_file()]
        for name, limit in contents.wanted(names, str(self)).items():
            caps.check((inner / name).rename(folder / name).stat().st_size, limit, "bytes", f"{self}: {name}")
        file.unlink()
        shutil.rmtree(unpacked)
        entry.shrink()
        contents.check_rank(folder)
        return Version(reply.validators.model_dump_json(), _max_age(reply))


def _max_age(reply: Reply) -> int:
    """The seconds for which the server lets a copy be used unasked, but no more than a Hub id gets."""
    rules = reply.headers.get("Cache-Control", "").lower()
    found = re.search(r"\bmax-age=(\d{1,10})\b", rules)
    if found is None or "no-cache" in rules or "no-store" in rules:
        return 0
    return min(int(found[1]), FRESH_SECONDS)


class _Sibling(BaseModel):
    rfilename: str


class _Listing(BaseModel):
    sha: str = Field(pattern=r"^[0-9a-f]{40}$")
    siblings: list[_Sibling]


@dataclass(frozen=True)
class HubId:
    hub: Url  # which ends in a slash
    repository: str
    revision: str | None

    def __str__(self) -> str:
        return f"{self.repository}@{self.revision}" if self.revision else self.repository

    @property
    def identity(self) -> str:
        return f"hub {self._listing_url.whole}"

    def confirm(self, mark: str, transfer: Transfer) -> Version | None:
        """The version of this commit, if the revision still names it."""
        with self._looking_up():
            _, body = transfer.ask(self._listing_url, str(self), {}, caps.TEXT_BYTES)
            return Version(mark, FRESH_SECONDS) if _Listing.model_validate_json(body).sha == mark else None

    def fill(self, folder: Path, entry: Entry, transfer: Transfer) -> Version:
        with self._looking_up():
            transfer.get(self._listing_url, str(self), body := io.BytesIO(), caps.TEXT_BYTES)
            listing = _Listing.model_validate_json(body.getvalue())
        left = caps.DOWNLOAD_BYTES
        for name, limit in contents.wanted({file.rfilename for file in listing.siblings}, str(self)).items():
            url = self._url(f"{self.repository}/resolve/{listing.sha}/{name}")
            with (folder / name).open("wb") as out:
                transfer.get(url, f"{self}: {name}", out, min(limit, left), entry.grow)
                left -= out.tell()
            if name == contents.CONFIG:
                contents.check_rank(folder)
        return Version(listing.sha, FRESH_SECONDS)

    @contextmanager
    def _looking_up(self) -> Iterator[None]:
        try:
            yield
        except StatusError as error:
            if error.status not in (401, 403, 404):
                raise
            raise GoneError(
                f"{self} is not a public repository on the Hub, or has no such revision. "
                "For a private adapter, give a signed URL of its archive"
            ) from None
        except ValidationError:
            raise ModelError(f"The Hub's list of the files of {self} could not be read") from None

    @property
    def _listing_url(self) -> Url:
        return self._url(f"api/models/{self.repository}/revision/{quote(self.revision or 'main', safe='')}")

    def _url(self, route: str) -> Url:
        return self.hub._replace(target=self.hub.target + route)


def parse_source(text: str, hosts: Collection[str], param: str) -> Archive | HubId:
    """It looks at no file, so its errors tell nothing of what is on this machine. `param` names the input."""
    if not hosts:
        raise InputError(f"{param} is turned off here: lora_hosts is empty", param)
    hub, text = f"{constants.ENDPOINT.rstrip('/')}/", text.strip()
    if found := _HUB_ID.fullmatch(text.removeprefix(hub).removesuffix("/")):  # or the address of its page
        return HubId(allowed_url(hub, hosts, f"{param} is a Hub id, and the Hub"), found[1], found[2])
    if "://" in text:
        return Archive(allowed_url(text, hosts, param))
    raise InputError(
        f"{param}={brief(shown(text))}: should be the http or https URL of a zip or tar, or a Hub id (owner/name)",
        param,
    )
