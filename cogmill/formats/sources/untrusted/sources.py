"""The two things that a caller may name, an archive's URL and a Hub id, and how each becomes a folder."""

import io
import re
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import constants
from pydantic import BaseModel, Field, ValidationError

from cogmill.errors import InputError, ModelError, brief
from cogmill.formats.sources.archive import adapter_in
from cogmill.formats.sources.unpack import unpack
from cogmill.formats.sources.untrusted import caps, contents
from cogmill.formats.sources.untrusted.archives import CappedArchive
from cogmill.formats.sources.untrusted.store import Entry
from cogmill.formats.sources.untrusted.transfer import StatusError, Transfer
from cogmill.formats.sources.untrusted.urls import Url, allowed_url

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?:@(\w[\w./+-]{0,199}))?", re.ASCII)


@dataclass(frozen=True)
class Archive:
    url: Url

    def __str__(self) -> str:
        return str(self.url)

    @property
    def identity(self) -> str:
        """The signature is part of it: without one, a caller must not get what another fetched with one."""
        return self.url.whole

    def fill(self, folder: Path, entry: Entry, transfer: Transfer) -> None:
        file, unpacked = entry.path / "archive", entry.path / "unpacked"
        with file.open("wb") as out:
            transfer.get(self.url, str(self), out, caps.DOWNLOAD_BYTES, entry.grow)
        unpack(file, unpacked, str(self), CappedArchive(str(self), entry.grow, transfer.check))
        inner = adapter_in(unpacked, str(self)) or unpacked
        names = [path.name for path in inner.iterdir() if path.is_file()]
        for name, limit in contents.wanted(names, str(self)).items():
            caps.check((inner / name).rename(folder / name).stat().st_size, limit, "bytes", f"{self}: {name}")
        file.unlink()
        shutil.rmtree(unpacked)
        entry.shrink()
        contents.check_rank(folder)


@dataclass(frozen=True)
class HubCommit:
    name: str  # as the caller gave it
    base: Url  # of its files
    files: tuple[str, ...]

    @property
    def identity(self) -> str:
        return f"commit {self.base.whole}"

    def fill(self, folder: Path, entry: Entry, transfer: Transfer) -> None:
        left = caps.DOWNLOAD_BYTES
        for name, limit in contents.wanted(self.files, self.name).items():
            url = self.base._replace(target=self.base.target + name)
            with (folder / name).open("wb") as out:
                left -= transfer.get(url, f"{self.name}: {name}", out, min(limit, left), entry.grow)
            if name == contents.CONFIG:
                contents.check_rank(folder)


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

    def look_up(self, transfer: Transfer) -> HubCommit:
        route, body = f"api/models/{self.repository}/revision/{quote(self.revision or 'main', safe='')}", io.BytesIO()
        try:
            transfer.get(self._url(route), str(self), body, caps.TEXT_BYTES)
            listing = _Listing.model_validate_json(body.getvalue())
        except StatusError as error:
            if error.status not in (401, 403, 404):
                raise
            raise ModelError(
                f"{self} is not a public repository on the Hub, or has no such revision. "
                "For a private adapter, give a signed URL of its archive"
            ) from None
        except ValidationError:
            raise ModelError(f"The Hub's list of the files of {self} could not be read") from None
        files = contents.wanted({file.rfilename for file in listing.siblings}, str(self))
        return HubCommit(str(self), self._url(f"{self.repository}/resolve/{listing.sha}/"), tuple(files))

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
    shown = brief(text.partition("?")[0].rpartition("@")[2] if ":" in text else text.partition("?")[0])
    raise InputError(
        f"{param}={shown}: should be the http or https URL of a zip or tar, or a Hub id (owner/name)", param
    )
