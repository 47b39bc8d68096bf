"""Downloads from the Hugging Face Hub: the small files first, then only the weights that will be used."""

import logging
import re
import secrets
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers, filter_repo_objects, tqdm
from urllib3.util import Retry

from cogmill.errors import ModelError
from cogmill.formats.peft.adapter import WEIGHT_FILES
from cogmill.sources import side_files
from cogmill.sources.retry import TransientError, asked_wait, busy_reason, is_transient, retried
from cogmill.sources.weight_files import of_quantization, only_set, weight_sets

log = logging.getLogger(__name__)
T = TypeVar("T")

_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?(@[^\s?:]+)?")
_SMALL_FILES = ["*.json", "tokenizer.model", "chat_template.jinja"]
_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"  # the one small file that is wanted from a subfolder
_HEADER_BYTES = 32 * 2**20  # a GGUF header holds the vocabulary
_TIMEOUT = 10
_FILES_AT_ONCE = 8
_RETRY = Retry(total=2, backoff_factor=1.5)  # the library itself resumes a file when a connection drops
_QUERY = re.compile(r"(https?://[^\s?]*)\?[^\s'\"]*")


def _without_queries(record: logging.LogRecord) -> bool:
    record.msg, record.args = _QUERY.sub(r"\1", record.getMessage()), None
    return True


# When a download stumbles, these two print the signed URL that the Hub redirected it to.
for _logger in ("huggingface_hub.file_download", "huggingface_hub.utils._http"):
    logging.getLogger(_logger).addFilter(_without_queries)


def is_hub_id(name: str) -> bool:
    return _ID.fullmatch(name) is not None


@dataclass
class Repository:
    name: str  # `owner/name`, which `:quantization` and then `@revision` may follow
    revision: str | None = None
    cache_dir: str | None = None
    offline: bool = False
    local_dir: Path | None = None  # plain files go here, in place of the cache
    quantization: str = field(default="", init=False)  # of the GGUF file to take, such as Q4_K_M
    commit: str | None = field(default=None, init=False)  # what the Hub last said that the revision is
    _names: list[str] = field(default_factory=list, init=False)  # of that commit's files

    def __post_init__(self) -> None:
        self.name, _, suffix = self.name.partition("@")
        if suffix and self.revision not in (None, suffix):
            raise ModelError(f"{self.name}@{suffix} and revision={self.revision!r} name different revisions")
        self.name, _, self.quantization = self.name.partition(":")
        self.revision = suffix or self.revision
        self.offline = self.offline or constants.HF_HUB_OFFLINE

    @property
    def title(self) -> str:
        """What the model is called."""
        return f"{self.name}:{self.quantization}" if self.quantization else self.name

    def model(self, model_file: str | None) -> tuple[Path, list[str]]:
        """The folder, and the names of the weights in it."""
        return self._persisting(partial(self._model, model_file))

    def outline(self, model_file: str | None, scratch: Path) -> list[str]:
        """Like `model`, into `scratch`, but weights that are not here yet are sparse files holding only the header."""
        folder, shards, starts = self._persisting(partial(self._outline, model_file))
        for file in filter(Path.is_file, folder.rglob("*")):
            (scratch / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            (scratch / file.relative_to(folder)).symlink_to(file)
        for shard, (start, size) in starts.items():
            (scratch / shard).parent.mkdir(parents=True, exist_ok=True)
            with (scratch / shard).open("wb") as stand_in:
                stand_in.write(start)
                stand_in.truncate(size)
        return shards

    def adapter(self) -> Path:
        return self._persisting(self._adapter)

    def is_adapter(self) -> bool:
        folder, names = self._persisting(self._listing)
        return "adapter_config.json" in names and not weight_sets(folder, names)

    def look_up(self) -> list[str]:
        """Ask the Hub, once, for the revision's commit. Returns the names of its files."""
        info = self._explained(lambda: hf.model_info(self.name, revision=self.revision, timeout=_TIMEOUT))
        self.commit, self._names = info.sha, [file.rfilename for file in info.siblings or ()]
        return self._names

    def _model(self, model_file: str | None) -> tuple[Path, list[str]]:
        _, shards = self._choose(model_file)
        return self._weights(shards), shards

    def _outline(self, model_file: str | None) -> tuple[Path, list[str], dict[str, tuple[bytes, int]]]:
        folder, shards = self._choose(model_file)
        absent = [shard for shard in shards if not self.offline and not (folder / shard).exists()]
        for shard in absent:
            if not shard.endswith((".safetensors", ".gguf")):
                raise ModelError(f"{self.name}: {shard} has no header to read by itself; download it first")
        return folder, shards, {shard: self._explained(partial(self._start_of, shard)) for shard in absent}

    def _adapter(self) -> Path:
        _, names = self._listing()
        if self.quantization:
            names = of_quantization(names, self.quantization, self.name)
        weights = [name for name in WEIGHT_FILES if name in names][:1] or [n for n in names if n.endswith(".gguf")]
        if len(weights) != 1:
            raise ModelError(f"{self.name} is not an adapter: it should hold {' or '.join(WEIGHT_FILES)}, or one GGUF")
        return self._weights(weights) / weights[0]

    def _choose(self, model_file: str | None) -> tuple[Path, list[str]]:
        """The names of the weights, and a folder that holds the small files that go with them."""
        folder, names = self._listing()
        if self.quantization:
            names = of_quantization(names, self.quantization, self.name)
        shards = only_set(weight_sets(folder, names, model_file), self.name)
        if "/" in shards[0] and not shards[0].endswith(".gguf"):
            beside = [str(PurePosixPath(shards[0]).with_name(name)) for name in side_files.NAMES]
            if wanted := [name for name in beside if self.offline or name in names]:
                self._fetch(wanted)
        return folder, shards

    def _start_of(self, name: str) -> tuple[bytes, int]:
        url, start = hf.hf_hub_url(self.name, name, revision=self.commit), bytearray()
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

    def _listing(self) -> tuple[Path, list[str]]:
        """Fetch the small files. Returns their folder, and the names of all the files that can be had."""
        if not self.offline:
            names = self.look_up()
            if _TOOL_TEMPLATE in names:
                self._fetch([_TOOL_TEMPLATE])
            return self._fetch(_SMALL_FILES, literal=False), names
        folder = self._fetch(_SMALL_FILES, literal=False)
        return folder, [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]

    def _weights(self, names: list[str]) -> Path:
        """Fetch them, and only then point the revision at their commit, so that a load with no network finds them.

        Given a branch, the library would move it before it had fetched anything.
        """
        folder, revision = self._fetch(names, bar=not all(map(self._has, names))), self.revision or "main"
        cached = not self.offline and self.local_dir is None
        if cached and revision != folder.name and all((folder / name).exists() for name in names):
            ref = folder.parents[1] / "refs" / revision
            with suppress(OSError):  # a cache that is read-only still serves
                ref.parent.mkdir(parents=True, exist_ok=True)
                (fresh := folder.parents[1] / f".ref-{secrets.token_hex(8)}").write_text(folder.name)
                fresh.replace(ref)
        return folder

    def _has(self, name: str) -> bool:
        if self.local_dir is not None:
            return (self.local_dir / name).exists()
        return self.offline or isinstance(hf.try_to_load_from_cache(self.name, name, self.cache_dir, self.commit), str)

    def _fetch(self, patterns: list[str], *, literal: bool = True, bar: bool = False) -> Path:
        wanted: dict[str, Any] = {
            "allow_patterns": [re.sub(r"[*?[]", r"[\g<0>]", name) for name in patterns] if literal else patterns,
            "ignore_patterns": None if literal else ["*/*"],
        }
        places: dict[str, Any] = {"cache_dir": self.cache_dir, "local_dir": self.local_dir}
        if self.offline:
            stored = partial(hf.snapshot_download, self.name, revision=self.revision, local_files_only=True)
            return Path(self._explained(partial(stored, **wanted, **places)))

        # `snapshot_download` would list the files again, and if that fails, return what an earlier download left.
        def fetch(name: str) -> None:
            tqdm_class = None if bar and sys.stderr.isatty() else _NoBar
            download = partial(hf.hf_hub_download, self.name, name, revision=self.commit, tqdm_class=tqdm_class)
            self._explained(partial(download, **places))

        with ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
            list(threads.map(fetch, filter_repo_objects(self._names, **wanted)))
        cache = Path(self.cache_dir or constants.HF_HUB_CACHE).expanduser().resolve()
        return (
            self.local_dir
            or cache / repo_folder_name(repo_id=self.name, repo_type="model") / f"snapshots/{self.commit}"
        )

    def _persisting(self, download: Callable[[], T]) -> T:
        """An earlier download serves as soon as the Hub fails or refuses. With none, a failure gets time to pass."""

        def attempt() -> T:
            try:
                return download()
            except (TransientError, _RefusedError) as failure:
                if (earlier := self._earlier(download)) is None:
                    raise
                log.warning("%s. Using an earlier download.", failure)
                return earlier

        try:
            return retried(attempt, _RETRY)
        except TransientError as failure:
            raise ModelError(f"{failure}. {self.name} is not wholly among the downloads") from None

    def _earlier(self, download: Callable[[], T]) -> T | None:
        if self.local_dir is not None:
            return None
        self.offline = True
        try:
            return download()
        except ModelError:
            return None
        finally:
            self.offline = False

    def _explained(self, call: Callable[[], T]) -> T:
        """The library's errors quote URLs, which may be signed, so only their kind is passed on."""
        login = "set HF_TOKEN to the token of an account that has access"
        try:
            return call()
        except errors.GatedRepoError:
            message = f"{self.name} is gated: accept its terms at huggingface.co/{self.name}, and {login}"
            raise _RefusedError(message) from None
        except errors.RevisionNotFoundError:
            raise ModelError(f"{self.name} has no branch, tag or commit {self.revision!r}") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise (ModelError if self.offline else _RefusedError)(
                f"{self.name} is neither a path here nor a repository on the Hub. "
                f"Check the name; if it is private, {login}"
            ) from None
        except Exception as error:
            if self.offline:
                raise ModelError(
                    f"{self.name} is not wholly among the downloads, and the Hub is off or out of reach. "
                    "Run once with the network, or give a folder"
                ) from None
            reply = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
            if reply is None or reply.status_code < 400:
                reason = getattr(error, "strerror", None) or type(error).__name__
                raise TransientError(f"{self.name} could not be downloaded ({reason})") from None
            if is_transient(reply.status_code):
                wait = asked_wait(reply.headers)
                message = f"{self.name} could not be downloaded ({busy_reason(reply.status_code, wait)})"
                raise TransientError(message, wait) from None
            message = f"The Hub refused {self.name} (HTTP {reply.status_code}). Check the name, or {login}"
            raise _RefusedError(message) from None


class _NoBar(tqdm):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords | {"disable": True})  # type: ignore[no-untyped-call]


class _RefusedError(ModelError):
    """The Hub will not give this account the repository."""
