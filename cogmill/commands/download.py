"""`cogmill download`: a model into weights/, or an adapter into loras/."""

import logging
import shutil
from pathlib import Path

from cogmill.errors import InputError, ModelError, brief
from cogmill.formats.sources.hub import Repository, is_hub_id
from cogmill.formats.sources.side_files import NAMES, side_files

log = logging.getLogger(__name__)


def run(name: str, revision: str | None, model_file: str | None, *, lora: bool) -> Path:
    """The folder appears only when it is whole. A second try keeps the files that the first one finished."""
    if not is_hub_id(name):
        raise InputError(f"{brief(name)} is not a Hub id, such as owner/name or owner/name@revision")
    if lora and model_file:
        raise InputError("model_file applies to a model, not to an adapter", "model_file")
    repository = Repository(name, revision)
    parts = [repository.name.partition("/")[2], repository.revision, model_file and _variant(Path(model_file))]
    target = Path("loras" if lora else "weights") / "-".join(filter(None, parts)).replace("/", "-")
    source, marker = f"{repository.name}@{repository.revision or 'main'}\n", target / ".source"
    if target.exists():
        if not marker.exists() or marker.read_text() != source:
            raise ModelError(f"{target} exists and did not come from {name}; move it away first")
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
    (staging / marker.name).write_text(source)
    return staging.rename(target)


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
