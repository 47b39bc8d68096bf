"""From the name of a model or adapter to its files on this machine."""

import shutil
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path

from cogmill.errors import InputError, ModelError, brief
from cogmill.formats import gguf
from cogmill.formats.files import FileKind, kind_of, read_json
from cogmill.formats.peft.adapter import WEIGHT_FILES
from cogmill.formats.tensors import Tensors
from cogmill.options import LoadOptions
from cogmill.sources import archive, hub, unpack
from cogmill.sources.side_files import side_files
from cogmill.sources.signed_urls import is_url, public, shown
from cogmill.sources.weight_files import only_set, weight_sets

_OUR_FOLDERS = ("weights/", "loras/")  # a mistyped path in these is no Hub id


@dataclass(frozen=True)
class ModelFiles:
    name: str
    folder: Path  # of the config and the tokenizer
    weights: list[Path]
    kind: FileKind
    root: Path | None = None  # the folder that was named, if the weights lie in a subfolder of it


def locate_model(name: str, options: LoadOptions, outline_in: Path | None = None) -> ModelFiles:
    """With `outline_in`, a model on the Hub is not downloaded: that folder gets its small files and headers."""
    if on_hub(name):
        repository = hub.Repository(name, options.revision, options.cache_dir, options.local_files_only)
        if outline_in is not None:
            return _files(repository.title, outline_in, repository.outline(options.model_file, outline_in))
        return _files(repository.title, *repository.model(options.model_file))
    if options.revision is not None:
        raise InputError(f"revision={options.revision!r} applies only to a Hub id", "revision")
    if is_url(name):
        folder = archive.fetch(name, options.cache_dir, offline=options.local_files_only)
        return _in_folder(unpack.SUFFIX.sub("", Path(public(name)).name), folder, options.model_file)
    if (path := _existing(name, "A model is")).is_dir():
        return _in_folder(path.resolve().name, path, options.model_file)
    if unpack.is_archive(path):
        folder = archive.unpacked(path, options.cache_dir)
        return _in_folder(unpack.SUFFIX.sub("", path.name), folder, options.model_file)
    if options.model_file not in (None, path.name):
        raise InputError(f"model_file={options.model_file!r}, but the model {name!r} is already a file", "model_file")
    return _in_folder(path.stem, path.parent, path.name)


def locate_adapter(name: str, options: LoadOptions) -> Path:
    if on_hub(name):
        return hub.Repository(name, None, options.cache_dir, options.local_files_only).adapter()
    path, packed = _unpacked(name, options, "An adapter is")
    if packed:
        path = archive.adapter_in(path, shown(name)) or path
    if path.is_dir() and not (path / "adapter_config.json").exists():
        found = list(path.glob("[!.]*.gguf"))
        return found[0] if len(found) == 1 else path
    return path


def is_adapter(name: str, options: LoadOptions) -> bool:
    """For a name that may be either. It fetches only what loading would. Weights with an adapter beside are a model."""
    if on_hub(name):
        return hub.Repository(name, options.revision, options.cache_dir, options.local_files_only).is_adapter()
    path, packed = _unpacked(name, options, "Weights are")
    if not path.is_dir():
        return path.name in WEIGHT_FILES or gguf.is_adapter(path)
    if options.model_file and (path / options.model_file).exists():
        return False
    if sets := weight_sets(path, [file.name for file in path.iterdir() if not file.is_dir()]):
        return all(gguf.is_adapter(path / shards[0]) for shards in sets)
    return archive.adapter_in(path, shown(name)) is not None if packed else (path / "adapter_config.json").exists()


def base_of(adapter: Path) -> str | None:
    """The model that a located adapter's config says it was trained on, with any revision."""
    config = read_json((adapter if adapter.is_dir() else adapter.parent) / "adapter_config.json", optional=True)
    base, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not isinstance(base, str) or not base:
        return None
    return f"{base}@{revision}" if revision and hub.is_hub_id(base) else base


def name_of(adapter: str) -> str:
    """What an adapter is called if nobody names it. As for a model, that is its Hub id, or its folder or archive."""
    if on_hub(adapter):
        return adapter.partition("@")[0]
    path = Path(public(adapter)) if is_url(adapter) else Path(adapter).expanduser().resolve()
    return path.parent.name if path.name in WEIGHT_FILES else unpack.SUFFIX.sub("", path.name)


def on_hub(name: str) -> bool:
    return hub.is_hub_id(name) and not name.startswith(_OUR_FOLDERS) and _found(name) is None


def _unpacked(name: str, options: LoadOptions, kind: str) -> tuple[Path, bool]:
    """What `name` stands for on this machine, and whether that came out of an archive."""
    if is_url(name):
        return archive.fetch(name, options.cache_dir, offline=options.local_files_only), True
    if (path := _existing(name, kind)).is_file() and unpack.is_archive(path):
        return archive.unpacked(path, options.cache_dir), True
    return path, False


def _existing(name: str, kind: str) -> Path:
    if (path := _found(name)) is None:
        forms = "a folder, a file, a Hub id (owner/name) or a URL that begins with http:// or https://"
        raise ModelError(f"{shown(name)} does not exist. {kind} {forms}")
    return path


def _found(name: str) -> Path | None:
    try:
        return path if (path := Path(name).expanduser()).exists() else None
    except RuntimeError:  # the home of a user who does not exist
        return None
    except OSError as error:
        raise ModelError(f"{brief(shown(name))} cannot be read: {error.strerror}") from None


def _in_folder(name: str, folder: Path, model_file: str | None) -> ModelFiles:
    names = [path.name for path in folder.iterdir() if not path.is_dir()]
    if model_file is not None and "/" in model_file and (inner := (folder / model_file).parent).is_dir():
        names += [f"{model_file.rpartition('/')[0]}/{path.name}" for path in inner.iterdir()]
    sets = weight_sets(folder, names, model_file)
    if len(sets) > 1:
        sets = [shards for shards in sets if not gguf.is_adapter(folder / shards[0])] or sets
    if not sets and "adapter_config.json" in names:
        raise ModelError(f"{folder} is an adapter, not a model: pass it in loras, with its base as the model")
    if len(sets) > 1 and _are_parts(folder, sets):
        sets = [[shard for shards in sets for shard in shards]]
    return _files(name, folder, only_set(sets, folder))


def _are_parts(folder: Path, sets: list[list[str]]) -> bool:
    """Whether oddly named safetensors files are shards of one model: whole alternatives share tensor names."""
    files = [folder / shard for shards in sets for shard in shards]
    if any(file.suffix != ".safetensors" for file in files):
        return False
    names = [name for file in files for name in Tensors([file])]
    return len(names) == len(set(names))


def _files(name: str, folder: Path, shards: list[str]) -> ModelFiles:
    weights = [folder / shard for shard in shards]
    kinds = [kind_of(file) for file in weights]  # reports a shard that is missing
    if (subfolder := weights[0].parent) == folder:
        return ModelFiles(name, folder, weights, kinds[0])
    beside = side_files(folder, subfolder)
    if len(homes := {file.parent for file in beside.values()}) <= 1:
        return ModelFiles(name, homes.pop() if homes else subfolder, weights, kinds[0], folder)

    # Every reader, exllamav2 among them, wants the config and the tokenizer in one folder.
    joined = Path(tempfile.mkdtemp(prefix="cogmill-", suffix=f"-{subfolder.name}"))
    files = ModelFiles(name, joined, weights, kinds[0], folder)
    weakref.finalize(files, shutil.rmtree, joined, ignore_errors=True)
    for file in beside.values():
        (joined / file.name).symlink_to(file.absolute())
    return files
