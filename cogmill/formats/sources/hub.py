"""Downloads from the Hugging Face Hub: the small files first, then only the weights that will be used."""

import logging
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers

from cogmill.errors import ModelError
from cogmill.formats.peft import WEIGHT_FILES
from cogmill.formats.sources.weight_files import only_set, weight_sets

log = logging.getLogger(__name__)
T = TypeVar("T")

_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\S+)?")
_SMALL_FILES = ["*.json", "tokenizer.model", "chat_template.jinja"]
_HEADER_BYTES = 32 * 2**20  # a GGUF header holds the vocabulary
_TIMEOUT = 10
_PAUSES = (1, 3)  # seconds before each further try; the library itself resumes a file when a connection drops


def is_hub_id(name: str) -> bool:
    return _ID.fullmatch(name) is not None


@dataclass
class Repository:
    name: str  # `owner/name`, or `owner/name@revision`
    revision: str | None = None
    cache_dir: str | None = None
    offline: bool = False
    local_dir: Path | None = None  # plain files go here, in place of the cache

    def __post_init__(self) -> None:
        self.name, _, suffix = self.name.partition("@")
        if suffix and self.revision not in (None, suffix):
            raise ModelError(f"{self.name}@{suffix} and revision={self.revision!r} name different revisions")
        self.revision = suffix or self.revision
        self.offline = self.offline or constants.HF_HUB_OFFLINE

    def model(self, model_file: str | None) -> tuple[Path, list[str]]:
        """The folder, and the names of the weights in it."""
        folder, names = self.listing()
        shards = only_set(weight_sets(folder, names, model_file), self.name)
        return self._fetch(shards), shards

    def outline(self, model_file: str | None, scratch: Path) -> list[str]:
        """Like `model`, into `scratch`, but weights that are not here yet are sparse files holding only the header."""
        folder, names = self.listing()
        shards = only_set(weight_sets(folder, names, model_file), self.name)
        for file in filter(Path.is_file, folder.rglob("*")):
            (scratch / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            (scratch / file.relative_to(folder)).symlink_to(file)
        for shard in shards:
            if self.offline or (folder / shard).exists():
                continue
            if not shard.endswith((".safetensors", ".gguf")):
                raise ModelError(f"{self.name}: {shard} has no header to read by itself; download it first")
            start, size = self._retried(partial(self._start_of, shard))
            (scratch / shard).parent.mkdir(parents=True, exist_ok=True)
            with (scratch / shard).open("wb") as stand_in:
                stand_in.write(start)
                stand_in.truncate(size)
        return shards

    def _start_of(self, name: str) -> tuple[bytes, int]:
        url, start = hf.hf_hub_url(self.name, name, revision=self.revision), bytearray()
        size = hf.get_hf_file_metadata(url).size or 0
        wanted = min(size, _HEADER_BYTES)
        headers = build_hf_headers() | {"Range": f"bytes=0-{wanted - 1}"}
        with hf.get_session().stream("GET", url, headers=headers, follow_redirects=True) as reply:
            reply.raise_for_status()
            for block in reply.iter_bytes():
                start += block
                if name.endswith(".safetensors") and len(start) >= 8:
                    wanted = min(wanted, 8 + int.from_bytes(start[:8], "little"))
                if len(start) >= wanted:
                    break
        return bytes(start[:wanted]), size

    def adapter(self) -> Path:
        _, names = self.listing()
        weights = [name for name in WEIGHT_FILES if name in names][:1] or [n for n in names if n.endswith(".gguf")]
        if len(weights) != 1:
            raise ModelError(f"{self.name} is not an adapter: it should hold {' or '.join(WEIGHT_FILES)}, or one GGUF")
        return self._fetch(weights) / weights[0]

    def listing(self) -> tuple[Path, list[str]]:
        """Fetch the small files. Returns their folder, and the names of all the files that can be had."""
        if not self.offline:
            try:
                info = self._retried(lambda: hf.model_info(self.name, revision=self.revision, timeout=_TIMEOUT))
                return self._fetch(_SMALL_FILES, literal=False), [file.rfilename for file in info.siblings or ()]
            except _UnreachableError as error:
                log.warning("%s; looking among earlier downloads", error)
                self.offline = True
        folder = self._fetch(_SMALL_FILES, literal=False)
        return folder, [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]

    def _fetch(self, patterns: list[str], *, literal: bool = True) -> Path:
        folder = self._retried(
            lambda: hf.snapshot_download(
                self.name,
                revision=self.revision,
                cache_dir=self.cache_dir,
                local_dir=self.local_dir,
                local_files_only=self.offline,
                allow_patterns=[re.sub(r"[*?[]", r"[\g<0>]", name) for name in patterns] if literal else patterns,
                ignore_patterns=None if literal else ["*/*"],
            )
        )
        return Path(folder)

    def _retried(self, call: Callable[[], T]) -> T:
        for pause in _PAUSES:
            try:
                return self._explained(call)
            except _UnreachableError:
                time.sleep(pause)
        return self._explained(call)

    def _explained(self, call: Callable[[], T]) -> T:
        """The library's errors quote URLs, which may be signed, so only their kind is passed on."""
        login = "set HF_TOKEN to the token of an account that has access"
        try:
            return call()
        except errors.GatedRepoError:
            raise ModelError(
                f"{self.name} is gated: accept its terms at huggingface.co/{self.name}, and {login}"
            ) from None
        except errors.RevisionNotFoundError:
            raise ModelError(f"{self.name} has no branch, tag or commit {self.revision!r}") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise ModelError(
                f"{self.name} is neither a path here nor a repository on the Hub. "
                f"Check the name; if it is private, {login}"
            ) from None
        except Exception as error:
            if self.offline:
                raise ModelError(
                    f"{self.name} is not wholly among the downloads, and the Hub is off or out of reach. "
                    "Run once with the network, or give a folder"
                ) from None
            status = getattr(getattr(error, "response", None), "status_code", 0)
            if 400 <= status < 500 and status not in (408, 429):
                raise ModelError(f"The Hub refused {self.name} (HTTP {status}). Check the name, or {login}") from None
            reason = getattr(error, "strerror", None) or (f"HTTP {status}" if status else type(error).__name__)
            raise _UnreachableError(f"{self.name} could not be downloaded ({reason})") from None


class _UnreachableError(ModelError):
    """A failure that may pass."""
