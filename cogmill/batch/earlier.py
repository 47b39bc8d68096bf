"""What earlier releases chose by themselves for the same files and options.

A cache key holds those choices, so an answer stored before one of them changed lies under another key. To change an
automatic choice, add a function to `_RELEASES` that gives back the choices of the release before.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from cogmill.errors import ModelError
from cogmill.formats.architectures import ALWAYS_NATIVE, architecture_of
from cogmill.formats.config import language_model, read_config
from cogmill.formats.files import read_json
from cogmill.model.rope import natural_length
from cogmill.options import LoadOptions
from cogmill.sources.locate import ModelFiles

_EXLLAMAV2_LENGTHS = ("max_sequence_length", "model_max_length", "max_position_embeddings", "max_seq_len")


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
    """It read the root's config for weights in a subfolder, and took the context from that file's keys alone.

    It had fewer architectures of its own, and gave the others to exllamav2.
    """
    earlier = replace(later, folder=files.root or later.folder)
    if later.runtime == "llamacpp":
        return [earlier]
    try:
        content = read_json(earlier.folder / "config.json")
        if architecture_of(content) not in ALWAYS_NATIVE and options.runtime in ("auto", "exllamav2"):
            contexts = [options.max_seq_len] if options.max_seq_len else _exllamav2_contexts(earlier.folder, options)
            return [earlier, *(Choices(earlier.folder, "exllamav2", context) for context in contexts)]
        if options.max_seq_len:
            return [earlier]
        declared = content.get("max_position_embeddings") or content.get("max_sequence_length") or 2048
        rope = read_config(earlier.folder).rope.model_copy(update={"max_position_embeddings": declared})
        then, now = (natural_length(one, options.rope_scale) for one in (rope, read_config(later.folder).rope))
    except ModelError:  # not a model whose context we choose
        return [earlier]
    held_down = later.context < now  # by memory or by the runtime, which did the same then
    return [replace(earlier, context=min(then, later.context) if held_down else then)]


def _exllamav2_contexts(folder: Path, options: LoadOptions) -> list[int]:
    """The length that the library read, up to 32,768. Unless flash-attn was installed, a window cut it further."""
    config, given = read_config(folder), language_model(read_json(folder / "config.json"))
    declared = next((given[key] for key in _EXLLAMAV2_LENGTHS if type(given.get(key)) is int), None)
    lengths = [declared] if declared else [2048, config.rope.max_position_embeddings]
    ropes = [config.rope.model_copy(update={"max_position_embeddings": length}) for length in lengths]
    contexts = [min(natural_length(rope, options.rope_scale), 32768) for rope in ropes]
    windows = {given.get("sliding_window") if given.get("use_sliding_window", True) else None, *config.windows}
    return contexts + [
        min(context, window) for context in contexts for window in windows if type(window) is int and window
    ]


_RELEASES: tuple[Callable[[Choices, ModelFiles, LoadOptions], list[Choices]], ...] = (_first_release,)  # newest first
