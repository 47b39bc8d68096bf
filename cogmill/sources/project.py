"""Downloads from the Hub into the project's own folders, weights/ and loras/."""

import hashlib
import logging
import shutil
from pathlib import Path

from cogmill.errors import InputError, ModelError, brief
from cogmill.sources.hub import Repository, is_hub_id
from cogmill.sources.side_files import NAMES, side_files
from cogmill.sources.signed_urls import shown

log = logging.getLogger(__name__)

_MARKER = ".source"  # its lines are the repository with its revision, the commit, and the folder's stamp


def download(name: str, revision: str | None, model_file: str | None, *, lora: bool) -> Path:
    """The folder appears, or is brought up to date, only when the download is whole.

    A second try keeps the files that the first one finished.
    """
    if not is_hub_id(name):
        raise InputError(f"{brief(shown(name))} is not a Hub id, such as owner/name or owner/name@revision")
    if lora and model_file:
        raise InputError("model_file applies to a model, not to an adapter", "model_file")
    repository = Repository(name, revision)
    variant = _variant(Path(model_file)) if model_file else repository.quantization
    parts = [repository.name.partition("/")[2], repository.revision, variant]
    target = Path("loras" if lora else "weights") / "-".join(filter(None, parts)).replace("/", "-")
    source = f"{repository.name}@{repository.revision or 'main'}"
    if target.exists() and _stays(target, repository, source):
        log.info("%s is already there.", target)
        return target

    repository.local_dir = staging = target.with_name(f".{target.name}.partial")
    fetched = [repository.adapter()] if lora else [staging / shard for shard in repository.model(model_file)[1]]
    if not lora and fetched[0].parent != staging:
        _raise_side_files(staging, fetched[0].parent)
    for file in fetched:
        if not file.exists():
            raise ModelError(f"{name} could not be downloaded whole: {file.name} is missing; run again to resume")
        file.replace(staging / file.name)  # out of any subfolder, so that the folder alone names the model
    shutil.rmtree(staging / ".cache", ignore_errors=True)
    (staging / _MARKER).write_text(f"{source}\n{repository.commit}\n{_stamp(staging)}\n")
    outdated = target.with_name(f".{target.name}.outdated.partial")
    shutil.rmtree(outdated, ignore_errors=True)
    if target.exists():
        target.rename(outdated)
    staging.rename(target)
    shutil.rmtree(outdated, ignore_errors=True)
    return target


def _stays(target: Path, repository: Repository, source: str) -> bool:
    """Whether the folder holds the revision's commit, or may hold the user's own work, or the Hub cannot say."""
    marker = target / _MARKER
    origin, *facts = marker.read_text().split("\n") if marker.exists() else [""]
    if origin != source:
        raise ModelError(f"{target} exists and did not come from {source}; move it away first")
    try:
        repository.look_up()
    except ModelError as error:
        log.warning("%s. Using an earlier download.", error)
        return True
    if repository.commit in facts:
        return True
    if _stamp(target) not in facts:
        log.warning("%s may hold changes of yours. Move it away to get the latest commit of %s.", target, source)
        return True
    return False


def _stamp(folder: Path) -> str:
    files = {str(path.relative_to(folder)): path.stat() for path in folder.rglob("*") if path.is_file()}
    listing = sorted((name, one.st_size, one.st_mtime_ns) for name, one in files.items() if name != _MARKER)
    return hashlib.sha256(repr(listing).encode()).hexdigest()


def _variant(model_file: Path) -> str:
    """A GGUF's name tells it from the others. Other weights have the same name in every subfolder."""
    return model_file.stem if model_file.suffix == ".gguf" else str(model_file.parent / model_file.stem)


def _raise_side_files(root: Path, subfolder: Path) -> None:
    """Leave in the root just the config and tokenizer that go with the subfolder's weights."""
    chosen = side_files(root, subfolder)
    for name in NAMES:
        if name in chosen:
            chosen[name].replace(root / name)
        else:
            (root / name).unlink(missing_ok=True)
