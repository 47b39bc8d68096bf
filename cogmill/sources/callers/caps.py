"""Bounds on an adapter that a caller names. docs/replicate-weights.md states them for users."""

from cogmill.errors import ModelError

URL_CHARACTERS = 8192
REDIRECTS = 5
SECONDS = 300  # for the download and the unpacking together
SILENT_SECONDS = 30
DOWNLOAD_BYTES = 4 * 2**30
UNPACKED_BYTES = 4 * 2**30
MEMBERS = 256
DEPTH = 16  # of a member's path
TEXT_BYTES = 4 * 2**20  # a config, a template, or a list of a repository's files
TENSOR_LIST_BYTES = 8 * 2**20  # an adapter on each expert of Qwen3-30B-A3B lists 37,248 tensors, in about 5.5 MB
PICKLE_SECONDS = 5
PICKLE_MEBIBYTES = 256
RANK = 256
CACHE_BYTES = 16 * 2**30


def check(count: int, limit: int, unit: str, what: str) -> None:
    if count > limit:
        raise ModelError(f"{what} has {count:,} {unit} or more; the limit is {limit:,}")
