"""What earlier releases chose by themselves for the same files and options.

A cache key holds those choices, so an answer stored before one of them changed lies under another key. To change an
automatic choice, add a function to `_RELEASES` that gives back the choices of the release before.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from cogmill.errors import ModelError
from cogmill.formats.config import read_config
from cogmill.formats.files import read_json
from cogmill.formats.sources.locate import ModelFiles
from cogmill.model.rope import natural_length
from cogmill.options import LoadOptions


@dataclass(frozen=True)
class Choices:
    folder: Path  # of the config and the tokenizer
    runtime: str
    context: int


def with_earlier(now: Choices, files: ModelFiles, options: LoadOptions) -> list[Choices]:
    """Today's choices, then each different one that an earlier release may have made, newest first."""
    found = [now]
    for release in _RELEASES:
        found += [earlier for later in found for earlier in release(later, files, options)]
    return list(dict.fromkeys(found))


def _first_release(later: Choices, files: ModelFiles, options: LoadOptions) -> list[Choices]:
    """It read the root's config for weights in a subfolder, and took the context from that file's keys alone."""
    earlier = replace(later, folder=files.root or later.folder)
    if options.max_seq_len or later.runtime == "llamacpp":
        return [earlier]
    try:
        content = read_json(earlier.folder / "config.json")
        declared = content.get("max_position_embeddings") or content.get("max_sequence_length") or 2048
        rope = read_config(earlier.folder).rope.model_copy(update={"max_position_embeddings": declared})
        then, now = (natural_length(one, options.rope_scale) for one in (rope, read_config(later.folder).rope))
    except ModelError:  # not a model whose context we choose
        return [earlier]
    held_down = later.context < now  # by memory or by the runtime, which did the same then
    return [replace(earlier, context=min(then, later.context) if held_down else then)]


_RELEASES: tuple[Callable[[Choices, ModelFiles, LoadOptions], list[Choices]], ...] = (_first_release,)  # newest first
